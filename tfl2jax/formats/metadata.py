"""The notes that the TFLite metadata tools add to a model's inputs and outputs."""

import logging
from collections.abc import Mapping

from tfl2jax.errors import FormatError
from tfl2jax.formats import flatbuffer
from tfl2jax.formats.flatbuffer import Table
from tfl2jax.formats.schema import load_schema
from tfl2jax.ir import Annotation, Module, Normalization, TensorId

SCHEMA = load_schema("metadata.schema", root="ModelMetadata", identifier=b"M001")
ENTRY = "TFLITE_METADATA"
_LOG = logging.getLogger(__name__)


def read_annotations(module: Module) -> dict[TensorId, Annotation]:
    if ENTRY not in module.metadata:
        return {}
    try:
        root = flatbuffer.decode(module.metadata[ENTRY], SCHEMA)
    except FormatError as error:
        _LOG.warning("Leaving out the model's %s, because %s", ENTRY, error)
        return {}
    return {
        TensorId(graph.index, tensor): _annotation(notes, module.associated_files)
        for graph, described in zip(module.graphs, root["subgraph_metadata"] or (), strict=False)
        for tensors, side in ((graph.inputs, "input"), (graph.outputs, "output"))
        for tensor, notes in zip(tensors, described[f"{side}_tensor_metadata"] or (), strict=False)
    }


def _annotation(notes: Table, files: Mapping[str, bytes]) -> Annotation:
    units = [unit["options"] for unit in notes["process_units"] or () if unit["options"]]
    normalizations = (
        Normalization(tuple(unit["mean"].tolist()), tuple(unit["std"].tolist()))
        for kind, unit in units
        if kind == "NormalizationOptions" and unit["mean"] is not None and unit["std"] is not None
    )
    labels = (
        tuple(files[file["name"]].decode("utf-8-sig", errors="replace").splitlines())
        for file in notes["associated_files"] or ()
        if file["type"] in ("TENSOR_AXIS_LABELS", "TENSOR_VALUE_LABELS") and file["name"] in files
    )
    kind, properties = (notes["content"] and notes["content"]["properties"]) or (None, None)
    rate = properties["sample_rate"] or None if properties and kind == "AudioProperties" else None
    return Annotation(next(normalizations, None), next(labels, None), rate)
