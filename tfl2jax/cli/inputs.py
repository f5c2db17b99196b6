"""Turns the files that a command names into a model's inputs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfl2jax.api.model import Model, plan_of
from tfl2jax.calling import arguments, batching
from tfl2jax.cli.arrays import Arrays, is_array_file, read_arrays
from tfl2jax.errors import InputError
from tfl2jax.ir import Shape
from tfl2jax.media import pictures, sounds
from tfl2jax.testing import dumps


class Inputs(NamedTuple):
    batches: Iterator[Arrays]
    """At least one. Each has samples along axis 0 for every input."""
    is_one_call: bool = False
    """Whether the files held just one call's inputs, without that axis."""
    titles: Sequence[str] = ()
    """The names of the samples, if they have any."""

    def whole(self) -> Arrays:
        first, *rest = self.batches
        if any(batch[0].shape[1:] != first[0].shape[1:] for batch in rest):
            raise InputError("The pictures differ in size. Name those of one size at a time.")
        return list(map(np.concatenate, zip(first, *rest, strict=True))) if rest else first


def holds_values(path: Path) -> bool:
    return is_array_file(path) or path.suffix.lower() in dumps.SUFFIXES


def read_inputs(
    model: Model, paths: Sequence[Path], mean: float | None, std: float | None
) -> Inputs:
    takes_pictures = len(model.inputs) == 1 and pictures.channel_axis(model.inputs[0]) is not None
    is_media = [path.suffix.lower() in (*pictures.SUFFIXES, *sounds.SUFFIXES) for path in paths]
    if all(map(is_array_file, paths)):
        return _of_arrays(model, paths)
    if not (others := [x for x in paths if not holds_values(x)]) or not (
        takes_pictures or any(is_media)
    ):
        return _of_dumps(model, paths)
    if not takes_pictures:
        raise InputError(
            f"{str(others[0])!r} holds no bare values, and the model takes no image. Save an "
            f"array with numpy.save for each of: {'; '.join(map(str, model.inputs)) or 'none'}."
        )
    if len(others) < len(paths):
        raise InputError("The inputs are either arrays or pictures. Run the two apart.")
    batches = pictures.PictureReader(model.inputs[0], mean, std).batches(paths)
    return Inputs(([batch] for batch in batches), titles=list(map(str, paths)))


def _of_dumps(model: Model, paths: Sequence[Path]) -> Inputs:
    """A model with one input may have its samples in several files."""
    if len(model.inputs) == 1:
        batches = [[dumps.read_samples(path, model.inputs[0])] for path in paths]
        batch = Inputs(iter(batches)).whole()
    else:
        pairs = zip(arguments.in_order(plan_of(model), paths, {}), model.inputs, strict=True)
        batch = [path and dumps.read_samples(path, spec) for path, spec in pairs]
    is_one_call = all(x is None or len(x) == 1 for x in batch)
    return Inputs(iter([batch]), is_one_call)


def _of_arrays(model: Model, paths: Sequence[Path]) -> Inputs:
    plan = plan_of(model)
    arrays = arguments.in_order(plan, *read_arrays(paths, plan.input_names))
    is_one_call = all(
        x is None or batching.fits(x.shape, _one_call(spec.shape))
        for x, spec in zip(arrays, model.inputs, strict=True)
    )
    batch = [x[None] if is_one_call and x is not None else x for x in arrays]
    return Inputs(iter([batch]), is_one_call)


def _one_call(shape: Shape) -> Shape:
    return (1, *shape[1:]) if shape[:1] == (None,) and len(shape) > 1 else shape
