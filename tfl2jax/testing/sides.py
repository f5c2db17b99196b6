"""The other side of a comparison: a runtime, or another model."""

import contextlib
from collections.abc import Iterator, Sequence

from tfl2jax import formats
from tfl2jax.api.model import Model, plan_of, sibling_of
from tfl2jax.errors import UnsupportedError
from tfl2jax.ir import Module
from tfl2jax.passes import halves
from tfl2jax.testing import parity, probes
from tfl2jax.testing.oracle import MODELLED_VERSION, Oracle, OracleError
from tfl2jax.testing.probed import Probed, Trace
from tfl2jax.testing.running import ONE_BY_ONE, Arrays, Call, in_forms_of

_KERNEL_SETS = {
    "reference": "LiteRT's reference kernels",
    "optimized": "LiteRT's optimized kernels",
    "xnnpack": "LiteRT with XNNPACK",
}


class Runtime:
    """LiteRT or TFLite Micro, whichever the model's arithmetic follows."""

    def __init__(self, probed: Probed, oracle: Oracle, kernels: str):
        if probed.module.dialect != "tflite":
            raise OracleError("LiteRT does not run Circle. Pass expected= or against='fake_quant'.")
        if kernels == "micro-single-rounding":
            raise OracleError(
                "No wheel of TFLite Micro rounds once. Pass recorded outputs as expected=."
            )
        self.probed, self.oracle, self.kernels = probed, oracle, kernels

    @property
    def name(self) -> str:
        if self.kernels == "micro":
            return "TFLite Micro"
        name = _KERNEL_SETS[self.kernels.removesuffix("-arm")]
        if (version := self.oracle.litert_version()) == MODELLED_VERSION:
            return name
        return f"{name} {version} (tfl2jax models {MODELLED_VERSION})"

    @property
    def versions(self) -> dict[str, str]:
        return {} if self.kernels == "micro" else {"litert": self.oracle.litert_version()}

    def outputs(self, calls: Sequence[Call]) -> Sequence[Arrays]:
        """Where the reference kernels refuse a file, the oracle is the kernel set that runs it."""
        errors = []
        for kernels in _KERNEL_SETS if self.kernels == "reference" else [self.kernels]:
            try:
                results = self.tensors(self.probed.outputs, calls, kernels)
            except OracleError as error:
                errors.append(error)
            else:
                self.kernels = kernels
                return results
        raise errors[0]

    def tensors(
        self, tensors: Sequence[int], calls: Sequence[Call], kernels: str | None = None
    ) -> Sequence[Arrays]:
        if not tensors:
            return [[]] * len(calls)
        probed = self.probed
        return self.oracle.run(
            formats.write(probes.exposed(probed.module, probed.entry, tensors)),
            [in_forms_of(probed.model, call) for call in calls],
            runtime=kernels or self.kernels,
            signature=plan_of(probed.model).signature.name if probed.entry else None,
            keep_state=probed.is_streaming,
        )

    def call(self, module: Module, inputs: Call, kernels: str | None = None) -> Arrays:
        return self.oracle.run(formats.write(module), [inputs], runtime=kernels or self.kernels)[0]

    def other_outputs(self, calls: Sequence[Call]) -> Iterator[Sequence[Arrays]]:
        """By LiteRT's other kernel sets, whose gap is the allowance of a float graph."""
        for kernels in self._others if self.probed.kind == "float" else ():
            with contextlib.suppress(OracleError):
                yield self.tensors(self.probed.outputs, calls, kernels)
        if self.probed.tolerance > parity.FLOAT_TOLERANCE:
            with contextlib.suppress(OracleError, UnsupportedError):
                yield self._in_float32(calls)

    def _in_float32(self, calls: Sequence[Call]) -> Sequence[Arrays]:
        """Only one kernel set runs most graphs of 16-bit floats, so this stands for another."""
        probed = self.probed
        module = probes.exposed(probed.module, probed.entry, probed.outputs).mapped(halves.widened)
        wide = Probed(
            probed.variant(formats.read(formats.write(module)), probed.arithmetic, probed.entry)
        )
        inputs = [
            [
                x if x is None else x.astype(spec.dtype)
                for x, spec in zip(call, wide.model.inputs, strict=True)
            ]
            for call in calls
        ]
        return Runtime(wide, self.oracle, self.kernels).tensors(wide.outputs, inputs)

    def others_alone(self, call: Call, fed: Trace) -> Iterator[Trace]:
        """Each op by itself in the other kernel sets, whose gap is a float op's allowance."""
        probed = self.probed
        if probed.entry or probed.model.stateful:
            return
        module = probes.isolated(probed.module, probed.entry, probed.inner)
        inputs = [*in_forms_of(probed.model, call), *(fed[index] for index in probed.inner)]
        for kernels in self._others:
            with contextlib.suppress(OracleError):
                yield dict(zip(probed.inner, self.call(module, inputs, kernels), strict=True))

    def has_allowance(self, index: int) -> bool:
        """Codes round otherwise in each set, which is no allowance for a float's last bits."""
        node = self.probed.writers[index]
        has_codes = any(t and t.is_quantized for t in self.probed.graph.tensors_of(node)[0])
        return not has_codes and node not in self.probed.deciders

    @property
    def _others(self) -> list[str]:
        return [kernels for kernels in _KERNEL_SETS if kernels != self.kernels]


class OtherModel:
    """The same graph, with other weights, encodings or arithmetic."""

    def __init__(self, probed: Probed, other: str | Model):
        if isinstance(other, str):
            module = probes.exposed(probed.module, probed.entry, probed.outputs)
            other = probed.variant(module, other, probed.entry)
        plan = plan_of(other)
        self.versions = dict[str, str]()
        self.probed, self.model = probed, sibling_of(other, float_io=False)
        self.name, self.is_real = (
            f"{plan.blueprint.arithmetic!r} arithmetic",
            plan.blueprint.is_real,
        )
        self._selected: dict[tuple[int, ...], Model] = {}

    def outputs(self, calls: Sequence[Call]) -> Sequence[Arrays]:
        return self.tensors(self.probed.outputs, calls)

    def tensors(self, tensors: Sequence[int], calls: Sequence[Call]) -> Sequence[Arrays]:
        if not (key := tuple(tensors)):
            return [[]] * len(calls)
        if key not in self._selected:
            self._selected[key] = self.model.select(key)
        return ONE_BY_ONE(self._selected[key], calls)


def have_one_graph(model: Model, other: Model) -> bool:
    return _wiring(model) == _wiring(other)


def _wiring(model: Model) -> tuple[object, ...]:
    plan = plan_of(model)
    graph = plan.blueprint.stored.graphs[plan.graph.index]
    shapes = [tensor.declared_shape for tensor in graph.tensors]
    return graph.inputs, shapes, [(node.inputs, node.outputs) for node in graph.nodes]
