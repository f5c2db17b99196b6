"""The data and the models that the notebooks use."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tfl2jax import formats
from tfl2jax.ir import Graph, Module, Node, Tensor

DIGITS = Path(__file__).parent / "digits" / "digits_int8.tflite"


def digits():
    """Training images, held-out images, and the labels of each. digits/train.py has the credit."""
    from sklearn import datasets, model_selection

    data = datasets.load_digits()
    images = np.float32(data.images[..., None] / 16)
    return model_selection.train_test_split(images, data.target, random_state=0)


def digits_as_circle():
    """The digit classifier's graph and weights, as the bytes of a Circle file."""
    return formats.write(replace(formats.read(DIGITS.read_bytes()), dialect="circle"))


def running_sum():
    """A model with explicit state: `after = before + sample`, and `size = abs(after)`."""
    sample, before, after, size = range(4)
    tensors = tuple(Tensor(name, "float32", (1,)) for name in "sample before after size".split())
    nodes = Node("ADD", (before, sample), (after,)), Node("ABS", (after,), (size,))
    return formats.write(Module((Graph(tensors, nodes, (sample, before), (size, after)),)))


def loudness_meter():
    """A streaming model: `level = 0.9 * level + 0.1 * abs(sample)`, with `level` a variable."""
    handle, sample, old, size, kept, added, level, keep, gain = range(9)
    tensors = (
        Tensor("handle", "resource"),
        *(Tensor(name, "float32", (1,)) for name in "sample old size kept added level".split()),
        Tensor("keep", "float32", (1,), data=np.float32([0.9])),
        Tensor("gain", "float32", (1,), data=np.float32([0.1])),
    )
    nodes = (
        Node("VAR_HANDLE", (), (handle,), {"shared_name": "level"}),
        Node("READ_VARIABLE", (handle,), (old,)),
        Node("ABS", (sample,), (size,)),
        Node("MUL", (old, keep), (kept,)),
        Node("MUL", (size, gain), (added,)),
        Node("ADD", (kept, added), (level,)),
        Node("ASSIGN_VARIABLE", (handle, level), ()),
    )
    return formats.write(Module((Graph(tensors, nodes, (sample,), (level,)),)))
