"""Loads a model."""

from tfl2jax.backends import default_backend
from tfl2jax.model import blueprint, files
from tfl2jax.model.model import Model
from tfl2jax.model.plan import OutputNames, Plan, Settings, find_outputs
from tfl2jax.passes.custom import CustomOps


def load(
    source: files.Source,
    *,
    signature: str | None = None,
    outputs: OutputNames | None = None,
    float_io: bool = False,
    arithmetic: str = "reference",
    custom_ops: CustomOps | None = None,
    strict_shapes: bool = True,
) -> Model:
    """Loads a model file as a JAX function, which compiles on its first call.

    Args:
        source: A path, or the file's bytes. The file may change or vanish afterwards.
        signature: The entry point; by default the first subgraph.
        outputs: Tensor keys or indices to return instead. Only what they need is run.
        float_io: Take and return real values, quantizing and dequantizing at the edges.
        arithmetic: Whose integers to reproduce: "reference" (LiteRT's reference kernels) or
            "micro" (TFLite Micro). Or "float", a differentiable form without rounding.
        custom_ops: A JAX function for each custom op's name. It gets the operands by position,
            and by keyword those of the op's options that it takes.
        strict_shapes: With `False`, any dimension of an input may differ from the file's.
    """
    shared, weights = blueprint.split(*files.read_source(source), arithmetic, custom_ops or {})
    tensors = None if outputs is None else find_outputs(shared, signature, outputs)
    settings = Settings(default_backend(), signature, tensors, float_io, strict_shapes)
    return Model(Plan(shared, settings), weights)
