"""The model that `load` returns."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax

from tfl2jax.arrays import Array
from tfl2jax.backends import refuse_fork
from tfl2jax.calling.arguments import converted
from tfl2jax.calling.binding import bind
from tfl2jax.calling.state import check_keys, checked_state
from tfl2jax.errors import InputError
from tfl2jax.ir import Module
from tfl2jax.model import display, editing, files, weights
from tfl2jax.model.keys import look_up
from tfl2jax.model.plan import Plan, TensorNames, find_tensors
from tfl2jax.model.specs import TensorSpec, TensorSpecs
from tfl2jax.ops.variables import State
from tfl2jax.runtime.calibration import calibrated
from tfl2jax.runtime.prediction import Prediction
from tfl2jax.runtime.runner import Runner


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A model file as a jitted JAX function: an immutable pytree whose leaves are its `params`."""

    _plan: Plan
    _leaves: tuple[Any, ...]

    def __init__(self, plan: Plan, leaves: Iterable[Any]):
        vars(self).update(_plan=plan, _leaves=tuple(leaves))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A model is immutable, so {name!r} cannot be set. See Model.replace.")

    def tree_flatten(self) -> tuple[tuple[Any, ...], Plan]:
        return self._leaves, self._plan

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Plan]:
        return [(jax.tree_util.DictKey(key), x) for key, x in self.params.items()], self._plan

    @classmethod
    def tree_unflatten(cls, plan: Plan, leaves: Iterable[Any]) -> "Model":
        return cls(plan, map(weights.snapshot, leaves))

    def __copy__(self) -> "Model":
        return Model(self._plan, self._leaves)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return Model.tree_unflatten(self._plan, copy.deepcopy(self._leaves, memo))

    def __repr__(self) -> str:
        return display.as_text(self._plan)

    def _repr_html_(self) -> str:
        return display.as_html(self._plan)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._plan.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._plan.outputs

    @property
    def tensors(self) -> Mapping[str, TensorSpec]:
        """Every tensor in the file, by key."""
        return TensorSpecs(self._plan.blueprint.ids, self._plan.spec)

    @property
    def metadata(self) -> Mapping[str, bytes]:
        return MappingProxyType(self._plan.blueprint.stored.metadata)

    @property
    def associated_files(self) -> Mapping[str, bytes]:
        """The files, such as label lists, that are appended to the model."""
        return MappingProxyType(self._plan.blueprint.stored.associated_files)

    @property
    def backend(self) -> str:
        return self._plan.settings.backend.id

    @property
    def device(self) -> Any:
        return self._plan.settings.backend.device

    @property
    def stateful(self) -> bool:
        return self._plan.stateful

    @property
    def signatures(self) -> tuple[str, ...]:
        return tuple(signature.name for signature in self._plan.blueprint.stored.signatures)

    @property
    def params(self) -> dict[str, Array]:
        """The weights, by key."""
        blueprint = self._plan.blueprint
        return dict(
            zip(map(blueprint.keys.__getitem__, blueprint.params), self._leaves, strict=True)
        )

    def replace(self, *, params: Mapping[str, Any]) -> "Model":
        """A model with some or all of its weights changed."""
        own = self._plan.blueprint
        ids = {own.keys[at]: at for at in own.layout}
        given = {look_up(ids, key, "param"): value for key, value in params.items()}
        blueprint, leaves = weights.assigned(own, self._leaves, given)
        plan = self._plan if blueprint is own else Plan(blueprint, self._plan.settings)
        return Model.tree_unflatten(plan, leaves)

    def with_quantization(self, changes: Mapping[str, Any]) -> "Model":
        """A model whose named tensors have another `(scale, zero_point)` or `quantization`.

        Stored integers stay as they are, and nothing propagates to other tensors.
        """
        blueprint, leaves = editing.requantized(self._plan.blueprint, self._runner.leaves, changes)
        return Model.tree_unflatten(Plan(blueprint, self._plan.settings), leaves)

    def save(self, path: str | os.PathLike[str], *, calibration: Any = None) -> None:
        """Writes the whole file atomically, in its own format, with this model's edits.

        With `calibration`, samples as `predict` takes them, the activations get the ranges that
        they take on those. For several inputs it is a tuple or a dict.
        """
        if calibration is None:
            data = editing.saved(self._plan.blueprint, self._runner.leaves)
        else:
            data = calibrated(self._runner, calibration)
        files.write_atomically(Path(path), data)

    def _stored_module(self) -> Module:
        return editing.stored_module(self._plan.blueprint, self._runner.leaves)

    def signature(self, name: str) -> "Model":
        """Another entry point of the same file, which shares this one's weights and state."""
        return self._sibling(signature=name, inputs=None, outputs=None)

    def select(
        self, outputs: TensorNames | None = None, *, inputs: TensorNames | None = None
    ) -> "Model":
        """A model that returns or takes other tensors, inner ones too, and runs what lies between.

        A side that is not named stays as it is.
        """
        find = functools.partial(find_tensors, self._plan.blueprint, self._plan.settings.signature)
        sides = {"inputs": inputs, "outputs": outputs}
        return self._sibling(**{side: find(x, side) for side, x in sides.items() if x is not None})

    def _sibling(self, **changes: Any) -> "Model":
        settings = replace(self._plan.settings, **changes)
        return Model(Plan(self._plan.blueprint, settings), self._leaves)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._plan, weights.checked(self._plan.blueprint, self._leaves))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """One output as an array, or several as a tuple that also answers to their names."""
        refuse_fork()
        self._refuse_streaming()
        return self._plan.result(self._runner.once(None, inputs, named).results)

    def init_state(self) -> State:
        """The state before the first step; empty for a file that has none."""
        return self._runner.initial_state()

    def step(self, state: State, /, *inputs: Any, **named: Any) -> tuple[Any, State]:
        """One call's outputs, and the state after it."""
        refuse_fork()
        plan = self._plan
        check_keys(plan, state)
        results, after, _ = self._runner.once(state, inputs, named)
        return plan.result(results), after or {}

    def scan(self, state: State, /, *inputs: Any, **named: Any) -> tuple[Any, State]:
        """`step` over inputs `[T, *shape]`: the stacked outputs, and the last state."""
        refuse_fork()
        state = checked_state(self._plan, state)
        call = bind(self._plan, converted(self._plan, inputs, named), state, are_steps=True)
        results, after, _ = self._runner.run(call)
        return self._plan.result(results), after or state

    def predict(
        self,
        /,
        *arrays: Any,
        batch_size: int | None = None,
        progress: bool | None = None,
        **named: Any,
    ) -> Any:
        """Runs a data set, whose samples lie along axis 0, and returns NumPy arrays.

        An array, memory map, list or indexed data set holds samples; any other iterable yields
        batches or samples. By default a progress bar appears once the run has taken a few seconds.
        """
        refuse_fork()
        self._refuse_streaming()
        prediction = Prediction(self._runner, arrays, named, batch_size, progress)
        return self._plan.result(prediction.joined())

    def predict_iter(
        self,
        /,
        *arrays: Any,
        batch_size: int | None = None,
        progress: bool | None = None,
        **named: Any,
    ) -> Iterator[Any]:
        """Like `predict`, but yields the results batch by batch, in order."""
        refuse_fork()
        self._refuse_streaming()
        prediction = Prediction(self._runner, arrays, named, batch_size, progress)
        return (self._plan.result(outputs) for outputs in prediction.batch_by_batch())

    def _refuse_streaming(self) -> None:
        if self._plan.is_streaming:
            raise InputError(
                "This model keeps state from one call to the next. Start with state = "
                "model.init_state(), and call outputs, state = model.step(state, *inputs), or "
                "model.scan for many steps."
            )


def plan_of(model: Model) -> Plan:
    """What was loaded, for the layers above the model. It is not public."""
    return model._plan


def stored_module_of(model: Model) -> Module:
    """The whole file with the model's weights, as `save` would write it."""
    return model._stored_module()


def sibling_of(model: Model, **settings: Any) -> Model:
    """The same weights under other `Settings`."""
    return model._sibling(**settings)
