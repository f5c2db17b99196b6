"""Tells from the inputs' shapes whether they make one call or many."""

from collections.abc import Sequence

import jax

from tfl2jax.arrays import Array
from tfl2jax.errors import Error, InputError, ValueNeededError
from tfl2jax.evaluate import NodeError
from tfl2jax.ir import Shape
from tfl2jax.model.memo import per_shapes
from tfl2jax.model.plan import Plan
from tfl2jax.model.static import Input, Static
from tfl2jax.passes import independence


def fits(shape: Sequence[int], declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        wanted is None or size == wanted for size, wanted in zip(shape, declared, strict=True)
    )


def _accepts(plan: Plan, place: int, shape: Sequence[int]) -> bool:
    tensors = plan.graph.tensors
    tensor = tensors[plan.graph.inputs[place]]
    # A file that marks its scalars leaves the mark off an input of unknown rank.
    # An old one leaves out the shapes of inner tensors.
    may_lack_rank = plan.settings.inputs or any(t.has_rank for t in tensors)
    any_rank = not tensor.shape and not tensor.has_rank and bool(may_lack_rank)
    return not plan.settings.strict_shapes or any_rank or fits(shape, tensor.declared_shape)


def accepts_all(plan: Plan, inputs: Sequence[Input]) -> bool:
    return all(x is None or _accepts(plan, place, x.shape) for place, x in enumerate(inputs))


def leads_with_batch(declared: Shape) -> bool:
    return declared[:1] in ((1,), (None,))


@per_shapes
def is_mapped(plan: Plan, inputs: Sequence[Input]) -> bool:
    """Whether the inputs' leading axis stands for independent calls. Raises if nothing fits."""
    shapes = {place: x.shape for place, x in enumerate(inputs) if x is not None}
    misfits = [place for place, shape in shapes.items() if not _accepts(plan, place, shape)]
    batched = {p: shape for p, shape in shapes.items() if not isinstance(inputs[p], Static)}
    leading = {shape[:1] for shape in batched.values()}
    could_map = (
        len(leading) == 1
        and not leading & {(), (1,)}
        and all(place in batched for place in misfits)
        and all(
            leads_with_batch(plan.inputs[place].shape) and _accepts(plan, place, (1, *shape[1:]))
            for place, shape in batched.items()
        )
    )
    if misfits and not could_map:
        raise _shape_error(plan, misfits[0], shapes[misfits[0]])
    return could_map and (bool(misfits) or _pins_batch(plan, inputs))


def _pins_batch(plan: Plan, inputs: Sequence[Input]) -> bool:
    """A converter may mark the batch as free, and still reshape to a constant that assumes 1."""

    def misfits(values: independence.Values) -> int:
        shapes = (values[index].shape for index in plan.graph.outputs)
        return sum(not fits(s, spec.shape) for s, spec in zip(shapes, plan.outputs, strict=True))

    try:
        of_one = plan.abstract_values(_with_batch(inputs, 1))
    except (NodeError, ValueNeededError):
        return False
    try:
        of_many = plan.abstract_values(inputs)
    except NodeError:
        return True
    is_folded = independence.folds_batch(plan.graph, plan.blueprint.profile, of_one, of_many)
    return is_folded and misfits(of_one) < misfits(of_many)


def is_splittable(plan: Plan, inputs: Sequence[Input]) -> bool:
    """Whether the graph takes the inputs as a free batch, and treats its samples independently."""
    if any(x is None or isinstance(x, Static) or not x.shape for x in inputs):
        return False
    leading = {x.shape[0] for x in inputs if x is not None}
    is_stack = len(leading) == 1 and 1 not in leading
    is_free = all(spec.shape[:1] == (None,) for spec in plan.inputs)
    if not (is_stack and (is_free or not plan.settings.strict_shapes)) or _is_symbolic(inputs):
        return False
    return _are_independent(plan, _with_batch(inputs, 1))


def _is_symbolic(inputs: Sequence[Input]) -> bool:
    return any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(inputs) for n in x.shape)


@per_shapes
def _are_independent(plan: Plan, one: Sequence[Input]) -> bool:
    """Whether a batch of samples like `one` gives what a call for each of them would."""
    is_declared = all(leads_with_batch(spec.shape) for spec in (*plan.inputs, *plan.outputs))
    is_accepted = all(
        _accepts(plan, place, x.shape) for place, x in enumerate(jax.tree.leaves(one))
    )
    if plan.stateful or not (is_declared and is_accepted):
        return False
    try:
        of_one = plan.abstract_values(one)
        of_many = plan.abstract_values(_with_batch(one, independence.MANY))
    except Error:
        return False
    return independence.are_independent(plan.graph, plan.blueprint.profile, of_one, of_many)


def _with_batch(inputs: Sequence[Input], size: int) -> list[Input]:
    """Their shapes and types, with another leading size."""
    return list(jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), inputs))


def one_of(calls: Sequence[Input]) -> list[Input]:
    """The shapes and types of one call, from inputs `[calls, *shape]`."""
    return list(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), calls))


def sample_shape(
    plan: Plan, place: int, shape: Sequence[int], index: int | None = None
) -> tuple[int, ...]:
    """The input shape of one call, for an array of this shape whose axis 0 holds the samples.

    With an `index`, the shape was taken from that sample of a list.
    """
    declared = plan.inputs[place].shape
    lacks_batch = leads_with_batch(declared) and len(shape) == len(declared)
    sample = (1,) * lacks_batch + tuple(shape[1:])
    if not shape or not _accepts(plan, place, sample):
        each = declared[1:] if leads_with_batch(declared) else declared
        wanted = ", ".join(["N", *("?" if size is None else str(size) for size in each)])
        got = f"got {list(shape)}" if index is None else f"sample {index} is {list(shape[1:])}"
        raise InputError(
            f"Samples for the input {plan.inputs[place]} go along axis 0, as [{wanted}], but {got}."
        )
    return sample


def drop_batch_axes(plan: Plan, inputs: Sequence[Input], results: Sequence[Array]) -> list[Array]:
    """From `[N, *shape]`, drops a leading axis of `shape` that is declared as 1 or as the batch."""
    is_one_of_a_batch = any(
        (spec.shape[:1] == (None,) or not plan.settings.strict_shapes) and x.shape[:1] == (1,)
        for spec, x in zip(plan.inputs, inputs, strict=True)
        if x is not None
    )
    droppable = ((1,), (None,)) if is_one_of_a_batch else ((1,),)
    return [
        x.squeeze(1) if x.shape[1:2] == (1,) and spec.shape[:1] in droppable else x
        for x, spec in zip(results, plan.outputs, strict=True)
    ]


def _shape_error(plan: Plan, place: int, shape: Sequence[int]) -> InputError:
    spec = plan.inputs[place]
    if fits((1, *shape), spec.shape):
        advice = "Add the leading axis, as in x[None]."
    elif len(shape) == 4 and fits((1, *shape[2:], shape[1]), spec.shape):
        advice = "The model wants channels last: use x.transpose(0, 2, 3, 1)."
    elif fits(shape[1:], spec.shape):
        advice = "For many samples, use model.predict or jax.vmap."
    elif spec.shape[:1] == (1,) and fits((1, *shape[1:]), spec.shape):
        advice = "A batch needs the same leading size on every input."
    elif length := _window_length(spec.shape, shape):
        advice = f"Cut it into windows of {length} values, and pass those to model.predict."
    elif _outputs_follow(plan, place, shape):
        advice = "Resize it, or load with strict_shapes=False to run at this size."
    else:
        advice = "Resize it to that shape."
    return InputError(f"The input {spec} got the shape {list(shape)}. {advice}")


def _window_length(declared: Shape, shape: Sequence[int]) -> int | None:
    """Of an input that is a signal, if the one given is longer."""
    *lead, length = declared or (None,)
    is_longer = length is not None and fits(shape, (*lead, None)) and shape[-1] > length
    return length if is_longer and set(lead) <= {1, None} else None


def _outputs_follow(plan: Plan, place: int, shape: Sequence[int]) -> bool:
    """A graph that takes another size and keeps its outputs' may well ignore part of the input."""
    stored = [plan.graph.tensors[index] for index in plan.graph.inputs]
    inputs = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in stored]
    inputs[place] = jax.ShapeDtypeStruct(shape, stored[place].dtype)
    try:
        shapes = plan.shapes(plan.graph.outputs, inputs)
    except Error:
        return False
    return not any(fits(own, spec.shape) for own, spec in zip(shapes, plan.outputs, strict=True))
