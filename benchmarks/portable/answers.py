"""What a model should return, in a form that travels to a machine without LiteRT."""

from typing import NamedTuple

import joblib

from tfl2jax.api.model import plan_of
from tfl2jax.testing import samples

OPS = "ops"
"""The name under which the one-op models are kept."""

PERIOD = 3
"""How many samples of a model are recorded. Timed runs repeat them."""
STEPS = 200


class Answer(NamedTuple):
    name: str
    arithmetic: str
    file: bytes | None
    """A given model stays in its own file."""
    calls: list | None
    """A given model's are seeded."""
    expected: list
    """The outputs of each call."""
    others: tuple = ()
    """The same from LiteRT's other kernels, which show how far floats may stray."""
    is_exact: bool = False


def inputs_for(model):
    return samples.seeded_for(model, STEPS if plan_of(model).is_streaming else PERIOD)


def save(answers, folder, name):
    joblib.dump(list(map(tuple, answers)), folder / f"{name}.answers", compress=3)


def load(folder, name):
    return [Answer(*fields) for fields in joblib.load(folder / f"{name}.answers")]
