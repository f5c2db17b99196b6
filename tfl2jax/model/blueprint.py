"""A model file without its weights, which all the models that come from one `load` share."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import FormatError, OptionError, suggestion
from tfl2jax.ir import Module, TensorId
from tfl2jax.model.keys import tensor_keys
from tfl2jax.model.programs import Compiler
from tfl2jax.passes import circle, params, real, rewrites
from tfl2jax.passes.custom import CustomOps, with_functions
from tfl2jax.profiles import CIRCLE_REFERENCE, PROFILES, Profile

_REAL_FORMS = {"float": real.to_real, "fake_quant": real.to_fake_quantized}


@dataclass(frozen=True, eq=False)
class Blueprint:
    name: str
    arithmetic: str
    custom_ops: CustomOps
    stored: Module
    computed: Module
    """What runs: the stored module, or its differentiable form."""
    params: Mapping[TensorId, tuple[tuple[int, ...], np.dtype[Any]]]
    """Each leaf's tensor, shape and type, in order."""

    @property
    def profile(self) -> Profile:
        if self.is_real or self.arithmetic == "reference":
            return CIRCLE_REFERENCE if self.stored.dialect == "circle" else PROFILES["reference"]
        return PROFILES[self.arithmetic]

    @property
    def is_real(self) -> bool:
        """Whether the leaves are real values, and not the codes that the file stores."""
        return self.arithmetic in _REAL_FORMS

    @functools.cached_property
    def keys(self) -> dict[TensorId, str]:
        return tensor_keys(self.stored)

    @functools.cached_property
    def ids(self) -> dict[str, TensorId]:
        return {key: at for at, key in self.keys.items()}

    @functools.cached_property
    def compiler(self) -> Compiler:
        return Compiler()

    @functools.cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        functions = self.custom_ops
        for part in _parts(
            (self.arithmetic, self.stored.graphs, self.stored.signatures, functions)
        ):
            digest.update(part)
        return digest.digest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Blueprint, (
            self.name,
            self.arithmetic,
            self.custom_ops,
            self.stored,
            self.computed,
            self.params,
        )


def split(
    name: str, module: Module, arithmetic: str, custom_ops: CustomOps
) -> tuple[Blueprint, list[NDArray[Any]]]:
    """A module's blueprint, and its weights."""
    known = [*PROFILES, *_REAL_FORMS]
    chosen = str(arithmetic).strip().lower()
    if chosen not in known:
        raise OptionError(f"There is no arithmetic {arithmetic!r}. {suggestion(chosen, known)}")
    module = module.mapped(rewrites.with_signed_hybrid_weights)
    computed = module.mapped(lambda graph: with_functions(rewrites.rewrite(graph), custom_ops))
    if chosen in _REAL_FORMS:
        try:
            with np.errstate(all="ignore"):
                computed = computed.mapped(_REAL_FORMS[chosen])
        except (ValueError, ArithmeticError) as error:
            raise FormatError(f"its quantization does not fit its tensors: {error}") from error
    else:
        if module.dialect == "circle":
            computed = computed.mapped(circle.with_float_islands)
        computed = computed.mapped(rewrites.with_packed_dense_weights)
    weights = params.find_params(computed)
    stored, computed = (params.without_params(form, weights) for form in (module, computed))
    layout = {at: (value.shape, value.dtype) for at, value in weights.items()}
    return Blueprint(name, chosen, dict(custom_ops), stored, computed, layout), list(
        weights.values()
    )


def _parts(value: Any) -> Iterator[bytes]:
    """A canonical spelling of nested values. Pickle's depends on which of them are one object."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = tuple(value.items())
    if isinstance(value, tuple):
        yield b"("
        for item in value:
            yield from _parts(item)
        yield b")"
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    else:
        yield f"{value!r},".encode()
