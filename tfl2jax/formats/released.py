"""Turns the model in a pickle of release 0.1.0 into a file.

Such a pickle names that release's classes. Their objects come back with the attributes that they
had then, whatever the classes have become, and only those attributes are read here.
"""

import math
from typing import Any

import numpy as np

from tfl2jax import ir
from tfl2jax.formats import writer

NAMES = {
    # What a pickle calls.
    "tfl2jax.model.blueprint.Blueprint": "name, arithmetic, custom_ops, stored, computed, params",
    "tfl2jax.model.plan.Plan": "what Blueprint returned, settings",
    "tfl2jax.model.model.Model": "nothing: it only looks up the next name there",
    "tfl2jax.model.model.Model.tree_unflatten": "what Plan returned, leaves in the tensors' order",
    "tfl2jax.model.outputs.Outputs": "names, values",
    # Named tuples, which it makes from their fields in order.
    "tfl2jax.ir.Annotation": "normalization, labels",
    "tfl2jax.ir.Normalization": "mean, std",
    "tfl2jax.ir.SparseLevel": "dense_size, segments, indices",
    "tfl2jax.ir.TensorId": "graph, tensor",
    # Classes whose `__dict__` it fills, and which are read afterwards.
    "tfl2jax.backends.Backend": "id, platform, ordinal, is_pinned, threads, fast_math, in_float16",
    "tfl2jax.ir.Quantization": "scale, zero_point, axis",
    "tfl2jax.model.plan.Settings": "backend, options, signature, outputs, float_io, strict_shapes",
    "tfl2jax.model.specs.TensorSpec": "its public attributes",
    "tfl2jax.options.Options": "_values, _by_backend",
    # The same, but any class will do, since only this module reads them, or nothing does.
    "tfl2jax.ir.BlockQuantization": "",
    "tfl2jax.ir.Graph": "",
    "tfl2jax.ir.Module": "",
    "tfl2jax.ir.Node": "",
    "tfl2jax.ir.Signature": "",
    "tfl2jax.ir.Sparsity": "",
    "tfl2jax.ir.Tensor": "",
    "tfl2jax.quant.encoding.Encoding": "",
}
"""The names that have to stay importable, and what a pickle passes to each."""


def file_of(stored: Any) -> bytes:
    """The file of a pickled `stored` module, with zeros in place of the weights.

    The leaves come later, and those of an optimizer's state are no weights at all. Each weight has
    a buffer of its own, since each had a leaf of its own.
    """
    old = vars(stored)
    module = ir.Module(
        graphs=tuple(_graph(vars(graph)) for graph in old["graphs"]),
        signatures=tuple(
            ir.Signature(**_picked(vars(signature), "name graph inputs outputs"))
            for signature in old["signatures"]
        ),
        **_picked(old, "dialect description metadata associated_files"),
    )
    return writer.write(module, shares_buffers=False)


def _picked(old: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: old[name] for name in names.split()}


def _graph(old: dict[str, Any]) -> ir.Graph:
    node_fields = "op inputs outputs options intermediates custom_options version index"
    return ir.Graph(
        tensors=tuple(_tensor(vars(tensor)) for tensor in old["tensors"]),
        nodes=tuple(ir.Node(**_picked(vars(node), node_fields)) for node in old["nodes"]),
        **_picked(old, "inputs outputs name index"),
    )


def _tensor(old: dict[str, Any]) -> ir.Tensor:
    fields = _picked(old, "name type shape free_axes has_rank data is_variable unknown_feature")
    if quantization := old["quantization"]:
        own = _picked(vars(quantization), "scale zero_point axis")
        fields["quantization"] = ir.Quantization(**own)
    if blocks := old["block_quantization"]:
        own = _picked(vars(blocks), "scales zero_points block_size block_shape is_ggml")
        fields["block_quantization"] = ir.BlockQuantization(**own)
    shape = old["shape"]
    if sparsity := old["sparsity"]:
        levels = tuple(ir.SparseLevel(*level) for level in vars(sparsity)["levels"])
        own = _picked(vars(sparsity), "traversal_order block_map")
        fields["sparsity"], shape = ir.Sparsity(levels=levels, **own), _stored_count(levels)
    if old["is_param"]:
        fields["data"] = np.zeros(shape, ir.DTYPES[old["type"]])
    return ir.Tensor(**fields)


def _stored_count(levels: tuple[ir.SparseLevel, ...]) -> int:
    sizes: list[int] = []
    for level in levels:
        sizes = [*sizes, level.dense_size] if level.indices is None else [len(level.indices)]
    return math.prod(sizes)
