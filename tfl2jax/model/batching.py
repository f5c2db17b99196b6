"""Tells from the inputs' shapes whether they make one call or many."""

from collections.abc import Sequence

import jax

from tfl2jax.arrays import Array
from tfl2jax.errors import Error, InputError, ValueNeededError
from tfl2jax.evaluate import NodeError
from tfl2jax.ir import Shape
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
    any_rank = not tensor.shape and not tensor.has_rank and any(t.has_rank for t in tensors)
    return not plan.settings.strict_shapes or any_rank or fits(shape, tensor.declared_shape)


def leads_with_batch(declared: Shape) -> bool:
    return declared[:1] in ((1,), (None,))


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

    def misfits(inputs: Sequence[Input]) -> int:
        try:
            shapes = plan.shapes(plan.graph.outputs, inputs)
        except NodeError:
            return len(plan.outputs) + 1
        except ValueNeededError:
            return 0
        return sum(not fits(s, spec.shape) for s, spec in zip(shapes, plan.outputs, strict=True))

    as_given = misfits(inputs)
    return as_given > 0 and misfits(first_of(inputs)) < as_given


def may_be_split(plan: Plan, one: Sequence[Input]) -> bool:
    """Whether a batch of samples like `one` gives what a call for each of them would."""
    graph, count = plan.graph, 8191
    if plan.stateful or not all(isinstance(x, jax.ShapeDtypeStruct) for x in one):
        return False
    many = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), one)
    tensors = [*graph.inputs, *(index for node in graph.nodes for index in node.outputs)]
    try:
        shapes = [dict(zip(tensors, plan.shapes(tensors, x), strict=True)) for x in (one, many)]
    except Error:
        return False
    is_declared = all(leads_with_batch(spec.shape) for spec in (*plan.inputs, *plan.outputs))
    return is_declared and independence.are_independent(graph, shapes[0], shapes[1], count)


def first_of(inputs: Sequence[Input]) -> list[Input]:
    """The shapes and types of a batch of one."""
    return list(jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), inputs))


def sample_shape(plan: Plan, place: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The input shape of one call, for an array of this shape whose axis 0 holds the samples."""
    declared = plan.inputs[place].shape
    lacks_batch = leads_with_batch(declared) and len(shape) == len(declared)
    sample = (1,) * lacks_batch + tuple(shape[1:])
    if not shape or not _accepts(plan, place, sample):
        each = declared[1:] if leads_with_batch(declared) else declared
        wanted = ", ".join(["N", *("?" if size is None else str(size) for size in each)])
        raise InputError(
            f"Samples for the input {plan.inputs[place]} go along axis 0, as [{wanted}], "
            f"but got {list(shape)}."
        )
    return sample


def drop_batch_axes(plan: Plan, inputs: Sequence[Input], results: Sequence[Array]) -> list[Array]:
    """From `[N, *shape]`, drops a leading axis of `shape` that is declared as 1 or as the batch."""
    has_free_batch = any(
        (spec.shape[:1] == (None,) or not plan.settings.strict_shapes) and x.shape[:1] == (1,)
        for spec, x in zip(plan.inputs, inputs, strict=True)
        if x is not None
    )
    droppable = ((1,), (None,)) if has_free_batch else ((1,),)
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
    else:
        advice = "Resize it, or load with strict_shapes=False if the graph allows other sizes."
    return InputError(f"The input {spec} got the shape {list(shape)}. {advice}")
