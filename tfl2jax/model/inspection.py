"""Describes a model file without running it."""

import functools
import html
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfl2jax import formats, markup
from tfl2jax.errors import printable
from tfl2jax.ir import Graph, TensorId
from tfl2jax.model import blueprint, display, files
from tfl2jax.model.keys import tensor_keys
from tfl2jax.model.specs import TensorSpec, TensorSpecs, stored_spec
from tfl2jax.passes import support


@dataclass(frozen=True)
class SignatureSpec:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]


@dataclass(frozen=True, repr=False)
class Description:
    """What a file holds. Shapes are the stored ones."""

    name: str
    description: str
    inputs: tuple[TensorSpec, ...]
    """Those of the first subgraph, like `outputs`."""
    outputs: tuple[TensorSpec, ...]
    tensors: Mapping[str, TensorSpec]
    signatures: Mapping[str, SignatureSpec]
    ops: Mapping[str, int]
    """How often each op occurs, over all subgraphs."""
    unsupported: Mapping[str, str]
    """The ops for which `load` would refuse the file, and why."""
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    associated_files: Mapping[str, bytes] = field(default_factory=dict)
    members: tuple[str, ...] = ()
    """The models of a bundle, as `member=` takes them."""
    _graph: tuple[Graph, Mapping[TensorId, str]] | None = field(default=None, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """All but the inner tensors and the files' contents, in the types that JSON has."""

        def plain(spec: TensorSpec) -> dict[str, Any]:
            scale, zero_point = (np.asarray(x).tolist() for x in spec.quantization or (None, None))
            return {
                "name": spec.name,
                "index": spec.index,
                "shape": spec.shape,
                "dtype": spec.type_name,
                "quantization": spec.quantization and {"scale": scale, "zero_point": zero_point},
            }

        def sides(entry: SignatureSpec) -> dict[str, Any]:
            return {
                side: {k: plain(x) for k, x in specs.items()} for side, specs in vars(entry).items()
            }

        return {
            "description": self.description,
            "inputs": list(map(plain, self.inputs)),
            "outputs": list(map(plain, self.outputs)),
            "signatures": {name: sides(entry) for name, entry in self.signatures.items()},
            "ops": dict(self.ops),
            "unsupported": dict(self.unsupported),
            "metadata": list(self.metadata),
            "associated_files": list(self.associated_files),
            "members": list(self.members),
        }

    def _repr_html_(self) -> str:
        notes = [
            *(("member", name) for name in self.members),
            *(("file", name) for name in self.associated_files),
            *(("signature", name) for name in self.signatures),
            *(("unsupported", f"{op}: {why}") for op, why in self.unsupported.items()),
        ]
        sides = {"input": self.inputs, "output": self.outputs}
        return (
            f"<p><b>{html.escape(self.name)}</b></p>"
            f"{markup.html_table([('', ''), *notes]) if notes else ''}"
            f"{display.graph_html(*self._graph, sides) if self._graph else ''}"
        )

    def __repr__(self) -> str:
        sections = {
            "members": list(map(repr, self.members)),
            "files": list(map(repr, self.associated_files)),
            "inputs": [f"{spec.titled} {spec.quantization or ''}".rstrip() for spec in self.inputs],
            "outputs": [
                f"{spec.titled} {spec.quantization or ''}".rstrip() for spec in self.outputs
            ],
            "signatures": list(map(repr, self.signatures)),
            "ops": [f"{printable(op)}: {count}" for op, count in self.ops.items()],
            "unsupported": [f"{printable(op)}: {why}" for op, why in self.unsupported.items()],
        }
        parts = ("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines)
        return "\n".join(
            [self.name + f", with {len(self.tensors)} tensors" * bool(self.tensors), *parts]
        )


def inspect(source: files.Source, *, member: str | None = None) -> Description:
    """Describes a model file, also one that `load` refuses. Nothing is compiled.

    Of a bundle of several models, it only lists the contents unless one is named.
    """
    contents = files.read_source(source)
    with files.naming_file(contents.name):
        bundle = None if member is not None else formats.bundle_in(contents.data)
        if bundle and len(bundle.models) > 1:
            others = bundle.associated_files()
            return Description(contents.name, "", (), (), {}, {}, {}, {}, {}, others, bundle.models)
    return _described(contents.name, contents.model(member))


def _described(name: str, file: formats.ModelFile) -> Description:
    module = file.module
    keys = tensor_keys(module)

    def spec(graph: int, index: int) -> TensorSpec:
        return stored_spec(module, TensorId(graph, index), keys[TensorId(graph, index)])

    def named(graph: int, tensors: Mapping[str, int]) -> dict[str, TensorSpec]:
        return {alias: spec(graph, index) for alias, index in tensors.items()}

    runnable, _ = blueprint.split(name, module, "reference", {})
    problems = support.problems(runnable.computed.graphs, runnable.profile)
    return Description(
        name,
        module.description,
        inputs=tuple(map(functools.partial(spec, 0), module.graphs[0].inputs)),
        outputs=tuple(map(functools.partial(spec, 0), module.graphs[0].outputs)),
        tensors=TensorSpecs({key: at for at, key in keys.items()}, lambda at: spec(*at)),
        signatures={
            entry.name: SignatureSpec(
                named(entry.graph, entry.inputs), named(entry.graph, entry.outputs)
            )
            for entry in module.signatures
        },
        ops=dict(Counter(node.op for graph in module.graphs for node in graph.nodes).most_common()),
        unsupported={problem.op: problem.reason for problem in problems},
        metadata=module.metadata,
        associated_files=module.associated_files,
        members=file.bundle.models if file.bundle else (),
        _graph=(module.graphs[0], keys),
    )
