"""LiteRT's classes, member for member. Scripts use some that start with an underscore."""

import enum
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import listing
from tfl2jax.interpreter import details
from tfl2jax.interpreter.details import Details
from tfl2jax.interpreter.errors import NativeCodeError, UsageError, raising
from tfl2jax.interpreter.file import File
from tfl2jax.interpreter.subgraph import Subgraph
from tfl2jax.model import files

_MOST_THREADS = 64
_NO_DELEGATES = "tfl2jax runs no delegates. tfl2jax.load takes backends= instead."


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


_ARITHMETICS = {
    "AUTO": "xnnpack",
    "BUILTIN": "xnnpack",
    "BUILTIN_REF": "reference",
    "BUILTIN_WITHOUT_DEFAULT_DELEGATES": "optimized",
}
"""By name, so that LiteRT's own enum works too."""


class Delegate:
    """Cannot be made, just as on a machine that lacks the library."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None):
        raise NativeCodeError(f"Cannot load {library!r}: {_NO_DELEGATES}")


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> Delegate:
    """Raises both a `ValueError` and an `OSError`, so that a script takes its path for the CPU."""
    return Delegate(library, options)


class Interpreter:
    """Like LiteRT's, it has XNNPACK's arithmetic by default, and carries state between calls.

    The keywords that tune how LiteRT hands nodes to a delegate change no result, there or here.
    """

    def __init__(
        self,
        model_path: str | bytes | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ):
        if experimental_delegates:
            raise NativeCodeError(_NO_DELEGATES)
        arithmetic = _ARITHMETICS.get(getattr(experimental_op_resolver_type, "name", ""))
        if arithmetic is None:
            raise UsageError(f"{experimental_op_resolver_type!r} is not an OpResolverType.")
        if num_threads is not None and not (isinstance(num_threads, Integral) and num_threads > 0):
            raise UsageError(f"num_threads must be a positive integer, not {num_threads!r}.")
        threads = min(int(num_threads or 0), _MOST_THREADS)
        with raising(ValueError):
            file = File(_source(model_path, model_content), arithmetic, threads)
        self._signatures = {signature.name: signature for signature in file.module.signatures}
        self._subgraphs = [
            Subgraph(file, index, keeps_all_tensors=experimental_preserve_all_tensors)
            for index in range(len(file.module.graphs))
        ]
        self._main = self._subgraphs[0]
        self._compresses_zero_points = experimental_compress_quantization_zero_points

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self._compresses_zero_points

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def _subgraph(self, index: int) -> Subgraph:
        if not 0 <= operator.index(index) < len(self._subgraphs):
            raise UsageError(f"There is no subgraph {index}: there are {len(self._subgraphs)}.")
        return self._subgraphs[index]

    def allocate_tensors(self) -> None:
        """Checks that the graph runs at the inputs' sizes. It is compiled when it is invoked."""
        self._main.allocate()

    def get_input_details(self) -> list[Details]:
        return [self._get_tensor_details(index, 0) for index in self._main.graph.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._get_tensor_details(index, 0) for index in self._main.graph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        count = len(self._subgraph(subgraph_index).graph.tensors)
        return [self._get_tensor_details(index, subgraph_index) for index in range(count)]

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        subgraph, index = self._subgraph(int(subgraph_index)), int(tensor_index)
        return details.of_tensor(
            subgraph.tensor(index),
            index,
            subgraph.shape(index),
            compress_zero_points=self._compresses_zero_points,
        )

    def _get_ops_details(self) -> list[Details]:
        return list(map(self._get_op_details, range(len(self._main.graph.nodes))))

    def _get_op_details(self, op_index: int) -> Details:
        graph, index = self._main.graph, operator.index(op_index)
        if not 0 <= index < len(graph.nodes):
            raise UsageError(f"There is no node {index}: there are {len(graph.nodes)}.")
        return details.of_node(graph, index)

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._main.resize(input_index, tensor_size, strict=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.write(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy: an array, or for a tensor without axes a NumPy scalar."""
        copy = self._subgraph(subgraph_index).read(tensor_index).copy()
        return copy if copy.ndim else copy[()]

    def tensor(self, tensor_index: int) -> Callable[[], Any]:
        """A function that gives the tensor's present array, which may be written to."""

        def view() -> Any:
            array = self._main.read(tensor_index)
            # A scalar could not be written to.
            return array if array.ndim or tensor_index in self._main.graph.inputs else array[()]

        return view

    def reset_all_variables(self) -> None:
        self._main.reset_variables()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            name: {side: list(tensors) for side, tensors in sides.items()}
            for name, sides in self._get_full_signature_list().items()
        }

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            name: {"inputs": _by_name(signature.inputs), "outputs": _by_name(signature.outputs)}
            for name, signature in self._signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        if signature_key is None and len(self._signatures) == 1:
            (signature_key,) = self._signatures
        return SignatureRunner(self, signature_key)


class InterpreterWithCustomOps(Interpreter):
    """Runs the custom ops that tfl2jax knows, as `Interpreter` does. It loads no native code."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **kwargs: Any):
        if custom_op_registerers:
            raise NativeCodeError(
                "tfl2jax runs no native kernels. Leave custom_op_registerers out for the custom "
                "ops that it knows, or give tfl2jax.load JAX functions in custom_ops=."
            )
        super().__init__(**kwargs)


class SignatureRunner:
    """Takes a signature's inputs by name, and returns its outputs by name, in sorted order."""

    def __init__(self, interpreter: Interpreter | None = None, signature_key: str | None = None):
        if interpreter is None:
            raise UsageError("A SignatureRunner needs an interpreter. See get_signature_runner.")
        known = interpreter._signatures
        if signature_key is None or signature_key not in known:
            raise UsageError(f"Name one of the model's signatures: {listing(known)}.")
        signature = known[signature_key]
        self._interpreter, self._subgraph_index = interpreter, signature.graph
        self._inputs, self._outputs = _by_name(signature.inputs), _by_name(signature.outputs)

    def __call__(self, /, **inputs: Any) -> dict[str, NDArray[Any]]:
        if inputs.keys() != self._inputs.keys():
            raise UsageError(f"The signature takes {list(self._inputs)}, but got {list(inputs)}.")
        subgraph = self._interpreter._subgraph(self._subgraph_index)
        for name, value in inputs.items():
            subgraph.resize(self._inputs[name], np.shape(value))
            subgraph.write(self._inputs[name], value)
        subgraph.invoke()
        return {
            name: self._interpreter.get_tensor(index, self._subgraph_index)
            for name, index in self._outputs.items()
        }

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(self._outputs)

    def _details(self, tensors: Mapping[str, int]) -> dict[str, Details]:
        describe = self._interpreter._get_tensor_details
        return {name: describe(index, self._subgraph_index) for name, index in tensors.items()}


def _source(path: str | bytes | os.PathLike[str] | None, content: bytes | None) -> files.Source:
    if path and not content:
        return os.fsdecode(path)
    if content and not path:
        if isinstance(content, str | os.PathLike):
            raise TypeError("model_content takes a file's bytes. Pass a path as model_path.")
        return content
    raise UsageError("Pass either model_path or model_content.")


def _by_name(tensors: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(tensors.items()))
