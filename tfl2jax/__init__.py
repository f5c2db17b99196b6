"""TFLite and Circle models as jitted JAX functions, bit-exact with LiteRT."""

from tfl2jax import pickles as _pickles  # noqa: F401  It tells pickle how to write a model.
from tfl2jax.api.load import load
from tfl2jax.api.model import Model
from tfl2jax.errors import (
    BackendError,
    Error,
    FormatError,
    InputError,
    OptionError,
    UnsupportedError,
)
from tfl2jax.interpreter import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)
from tfl2jax.media.predicting import predict_files
from tfl2jax.model.inspection import inspect
from tfl2jax.model.specs import TensorSpec
from tfl2jax.options import Options

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Delegate",
    "Error",
    "FormatError",
    "InputError",
    "Interpreter",
    "InterpreterWithCustomOps",
    "Model",
    "OpResolverType",
    "OptionError",
    "Options",
    "SignatureRunner",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "inspect",
    "load",
    "load_delegate",
    "predict_files",
]
