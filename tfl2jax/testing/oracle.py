"""Runs a model in LiteRT or TFLite Micro, in a child process."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from tfl2jax import formats
from tfl2jax.errors import Error

Arrays = list[NDArray[Any]]

MODELLED_VERSION = "2.5.1"
"""The release of LiteRT whose kernels the arithmetics follow."""


class OracleError(Error):
    """The other runtime is missing, refused the model, or aborted."""


class Oracle:
    """A child process that serves many runs, and is started again if one aborts it."""

    def __init__(self, python: str = sys.executable) -> None:
        self._python = python
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._log.close()
        self._child = None

    def run(
        self,
        model: bytes,
        calls: Sequence[Sequence[NDArray[Any] | None]],
        *,
        runtime: str = "reference",
        signature: str | None = None,
        keep_state: bool = False,
    ) -> list[Arrays]:
        """Each call's outputs. Inputs and outputs are in the subgraph's order.

        The runtime is the name of the arithmetic that models it.
        """
        if runtime == "micro":
            outputs = len(formats.read(model).graphs[0].outputs)
            return self._ask("run_micro", model, calls, outputs, keep_state)
        if signature is None:
            return self._ask("run_litert", runtime, model, calls, None, keep_state)
        module = formats.read(model)
        entry = next(entry for entry in module.signatures if entry.name == signature)
        graph = module.graphs[entry.graph]
        named = [
            [{name: inputs[graph.inputs.index(index)] for name, index in entry.inputs.items()}]
            for inputs in calls
        ]
        names = {index: name for name, index in entry.outputs.items()}
        results = self._ask("run_litert", runtime, model, named, signature, keep_state)
        return [[result[names[index]] for index in graph.outputs] for result in results]

    def litert_version(self) -> str:
        return str(self._ask("litert_version")[0])

    def _ask(self, function: str, *arguments: Any) -> list[Any]:
        if self._child is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            command = [self._python, "-P", str(Path(__file__).with_name("_child.py"))]
            pipe = subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump((function, arguments), self._child.stdin)
            self._child.stdin.flush()
            succeeded, reply = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._child.wait()
            self._log.seek(0)
            last_words = self._log.read()[-300:].decode(errors="replace")
            self.close()
            raise OracleError(f"The runtime aborted with status {status}: {last_words!r}") from None
        if not succeeded:
            raise OracleError(f"The runtime failed: {reply!r}")
        return list(reply)
