"""What the subgraphs of an interpreter share: the file's contents, and its state."""

import functools
from typing import Any

import jax

from tfl2jax.api.load import load
from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import FormatError, UnsupportedError
from tfl2jax.interpreter.errors import UsageError
from tfl2jax.ir import TensorId
from tfl2jax.model import files
from tfl2jax.ops.variables import State, variable_key


class File:
    """As in LiteRT, a file with ops that cannot run can still be described."""

    def __init__(self, source: files.Source, arithmetic: str, threads: int):
        self._loaded: Model | UnsupportedError
        options = {"number-of-threads": threads}
        try:
            self._loaded = load(source, arithmetic=arithmetic, options=options, strict_shapes=False)
            self.module = plan_of(self._loaded).blueprint.stored
        except FormatError:
            raise
        except UnsupportedError as refusal:
            self._loaded = refusal
            self.module = files.read_source(source).model().module

    @property
    def _model(self) -> Model:
        if isinstance(self._loaded, UnsupportedError):
            raise self._loaded
        return self._loaded

    def entry_point(self, graph: int) -> Model:
        if graph == 0:
            return self._model
        for signature in self.module.signatures:
            if signature.graph == graph:
                return self._model.signature(signature.name)
        raise UsageError(f"Subgraph {graph} has no signature, so only its constants can be read.")

    def constant(self, at: TensorId) -> Any:
        if (data := self.module[at].data) is not None:
            return data
        return plan_of(self._model).blueprint.unedited[at].data

    @functools.cached_property
    def state(self) -> State:
        with jax.enable_x64(True):
            return self._model.init_state()

    def reset_variables(self, index: int) -> None:
        if isinstance(self._loaded, Model):
            plan = plan_of(self._loaded)
            graph, blank = plan.module.graphs[index], plan.blank_state
            keys = (variable_key(graph, i) for i, x in enumerate(graph.tensors) if x.is_variable)
            self.state = self.state | {key: blank[key] for key in keys}
