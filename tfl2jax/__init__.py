"""TFLite and Circle models as jitted JAX functions, bit-exact with LiteRT."""

from tfl2jax.errors import (
    BackendError,
    Error,
    FormatError,
    InputError,
    OptionError,
    UnsupportedError,
)
from tfl2jax.interpreter import Interpreter, OpResolverType
from tfl2jax.model.inspection import inspect
from tfl2jax.model.load import load
from tfl2jax.model.model import Model
from tfl2jax.model.specs import TensorSpec
from tfl2jax.options import Options

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Error",
    "FormatError",
    "InputError",
    "Interpreter",
    "Model",
    "OpResolverType",
    "OptionError",
    "Options",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "inspect",
    "load",
]
