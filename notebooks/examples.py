"""The data and the models that the notebooks use."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfl2jax import formats
from tfl2jax.ir import Graph, Module, Node, Signature, Tensor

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


def tiny_llm(cache=256, width=32):
    """A bundle with a tokenizer of a few words, and one layer of attention with random weights."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = "? a and capital cat is it of sat the What where".split()
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    table = np.random.default_rng(0).standard_normal((len(words), width), np.float32)
    entries = [("prefill_64", 64), ("decode", 1)]
    parts = [_attention(n, *entry, table, cache) for n, entry in enumerate(entries)]
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as bundle:
        bundle.writestr("model.tflite", formats.write(Module(*zip(*parts, strict=True))))
        bundle.writestr("tokenizer.json", tokenizer.to_str())
    return stream.getvalue()


def _attention(index, name, length, embeddings, cache):
    """A subgraph and its signature, with the inputs and outputs of litert-torch's exports."""
    tensors, nodes = [], []

    def tensor(type, shape, data=None):
        tensors.append(Tensor(f"{name}_{len(tensors)}", type, shape, data=data))
        return len(tensors) - 1

    def constant(values):
        return tensor(values.dtype.name, values.shape, values)

    def apply(op, *operands, type="float32", **options):
        nodes.append(Node(op, operands, (tensor(type, ()),), options))
        return len(tensors) - 1

    inputs = {
        "tokens": tensor("int32", (1, length)),
        "input_pos": tensor("int32", (length,)),
        "mask": tensor("float32", (1, 1, length, cache)),
        "kv_cache": tensor("float32", (cache, embeddings.shape[1])),
    }
    table, first, one = constant(embeddings), constant(np.int32([0])), constant(np.int32([1]))
    rows = apply(
        "RESHAPE", apply("GATHER", table, inputs["tokens"]), constant(np.int32([length, -1]))
    )
    start = apply("SLICE", inputs["input_pos"], first, one, type="int32")
    corner = apply("CONCATENATION", start, first, type="int32")
    keys = apply("DYNAMIC_UPDATE_SLICE", inputs["kv_cache"], rows, corner)
    scores = apply("ADD", apply("BATCH_MATMUL", rows, keys, adj_y=True), inputs["mask"])
    mixed = apply("BATCH_MATMUL", apply("SOFTMAX", scores, beta=0.01), keys)
    outputs = {"kv_cache": keys}
    if length == 1:
        outputs["logits"] = apply("BATCH_MATMUL", mixed, table, adj_y=True)
    ends = (tuple(side.values()) for side in (inputs, outputs))
    graph = Graph(tuple(tensors), tuple(nodes), *ends, index=index)
    return graph, Signature(name, index, inputs, outputs)
