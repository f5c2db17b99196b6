"""Loads a model."""

import warnings
from collections.abc import Mapping
from typing import Any

from tfl2jax.api import effects
from tfl2jax.api.model import Model
from tfl2jax.backends import choose
from tfl2jax.errors import BackendError
from tfl2jax.model import blueprint, files, pairing
from tfl2jax.model.plan import Plan, Settings, TensorNames, find_signature, find_tensors
from tfl2jax.options import Options, backend_list
from tfl2jax.passes import real, validate
from tfl2jax.passes.custom import CustomOps


def load(
    source: files.Source,
    *,
    member: str | None = None,
    signature: str | None = None,
    inputs: TensorNames | None = None,
    outputs: TensorNames | None = None,
    carry: pairing.Pairs | None = None,
    float_io: bool = False,
    arithmetic: str = "reference",
    backends: Any = None,
    options: Options | str | Mapping[str, Any] | bytes | None = None,
    custom_ops: CustomOps | None = None,
    strict_shapes: bool = True,
) -> Model:
    """Loads a model file as a JAX function, which compiles on its first call.

    Args:
        source: A model, or a `.task` or `.litertlm` bundle, as a path or as bytes. The file may
            change or vanish afterwards.
        member: The name of a model in a bundle of several.
        signature: The entry point; by default the first subgraph.
        inputs: Keys or indices of inner tensors to start from. Any of the file's inputs that are
            still needed follow them.
        outputs: Tensor keys or indices to return instead. Only what they need is run.
        carry: `{output: input}`, for outputs that the next call takes as inputs, such as a KV
            cache. They become state for `step` and `scan`. `True` pairs equal signature names.
        float_io: Take and return real values, quantizing and dequantizing at the edges.
        arithmetic: Whose integers to reproduce: "reference" (LiteRT's reference kernels),
            "xnnpack" (LiteRT as it comes, on x86-64), "optimized" (the same without XNNPACK),
            "xnnpack-arm", "optimized-arm", "micro" (TFLite Micro) or "micro-single-rounding".
            Or a differentiable form: "float" (no rounding) or "fake_quant" (straight-through
            gradients).
        backends: A preference list or comma string, such as "GpuAcc,CpuAcc", of Arm NN's ids,
            JAX's platforms or devices. It overrides a list in `options`.
        options: An `Options`, or what `Options.parse` takes.
        custom_ops: A JAX function for each custom op's name. It gets the operands by position,
            and by keyword those of the op's options that it takes.
        strict_shapes: With `False`, any dimension of an input may differ from the file's.
    """
    parsed = Options.parse(options)
    effects.on_process(parsed)
    backend = choose(parsed.backends if backends is None else _listed(backends), parsed)
    contents = files.read_source(source)
    name, file = contents.name, contents.model(member)
    with files.naming_file(name):
        validate.check_storage(file.module)
        shared, weights = blueprint.split(name, file.module, arithmetic, custom_ops or {}, file)
    last = None if outputs is None else find_tensors(shared, signature, outputs, "outputs")
    first = None if inputs is None else find_tensors(shared, signature, inputs, "inputs")
    rest = parsed.without("backends")
    carried = pairing.find_carry(shared, find_signature(shared.stored, signature).graph, carry)
    settings = Settings(backend, rest, signature, last, float_io, strict_shapes, carried, first)
    plan = Plan(shared, settings)
    if shared.arithmetic == "fake_quant" and not any(map(real.has_codes, file.module.graphs)):
        warnings.warn(
            f'Nothing in {name} is quantized, so "fake_quant" rounds nothing, and is the same as '
            '"float". To train for quantization, convert the model to integers first.',
            stacklevel=2,
        )
    effects.on_plan(parsed, plan)
    return Model(plan, weights)


def _listed(backends: Any) -> tuple[Any, ...]:
    if not (entries := backend_list(backends)):
        raise BackendError("backends= is empty. Name one, such as CpuAcc, or leave it out.")
    return entries
