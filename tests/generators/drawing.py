"""The vocabulary in which a generator describes a random one-op model.

A kind is a tensor type, with `q` in front if it is quantized.
"""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np
from building import Net, file_of
from flatbuffers import flexbuffers
from hypothesis import settings

from tfl2jax import ir
from tfl2jax.profiles import PROFILES

GENERATORS = {}
"""By op, kind and the generator's name."""

ORACLES = {"LOCAL_RESPONSE_NORMALIZATION": "optimized"}
"""The reference kernel's window is one short, against NNAPI's published values. With `None`,
no runtime has the op, and each case knows its own answers."""

Q8 = "qint8 quint8"
Q = f"{Q8} qint16"


def generates(ops, kinds):
    def register(function):
        for op in ops.split():
            for kind in kinds.split():
                GENERATORS[op, kind, function.__name__] = function
        return function

    return register


def seeds(key, weight=1):
    """Fixed ones, which differ by generator. `--hypothesis-profile=thorough` asks for more."""
    first = zlib.crc32(repr(key).encode()) // 2
    count = max(int(weight * settings().max_examples) // 15, 1)
    for seed in range(first, first + count):
        print("seed", seed)  # Shown if the test fails.
        yield seed


def is_exact(key):
    op, kind, _ = key
    return kind.startswith("q") and not op.startswith("CUSTOM")


def is_modelled(runtime, key):
    op, kind, _ = key
    variants = PROFILES[runtime].variants_of(op)
    is_broken = (runtime, op, kind) == ("xnnpack", "BATCH_MATMUL", "hybrid")  # It gives zeros.
    is_there = ORACLES.get(op, runtime) and not is_broken
    return bool(is_there) and any(kind in variant.schemes for variant in variants)


@dataclass
class Operand:
    type: str
    q: tuple | None = None
    value: np.ndarray | None = None
    is_constant: bool = False
    fields: dict = field(default_factory=dict)
    blocks: tuple | None = None
    """Scales, the block size and the block shape."""

    @property
    def shape(self):
        return self.value.shape

    @property
    def scale(self):
        return self.q[0] if self.q else 1.0

    def like(self):
        """An output that has this operand's type and quantization."""
        return Operand(self.type, self.q)

    def having(self, value):
        return replace(self, value=np.asarray(value).astype(self.value.dtype))

    def variable(self):
        return replace(self, fields={"is_variable": True})

    def constant(self):
        return replace(self, is_constant=True)


def constant(value, type="int32", q=None):
    return Operand(type, q, np.asarray(value, ir.DTYPES[type]), is_constant=True)


class Case:
    """A node. A stateful one is called several times, with its inputs in another order."""

    def __init__(self, operands, outputs, *, calls=1, intermediates=(), subgraphs=(), **options):
        self.operands, self.intermediates, self.subgraphs = operands, intermediates, subgraphs
        self.options, self.lacks_option_table = options, False
        self.outputs = outputs if isinstance(outputs, list) else [outputs]
        self.inputs = [x.value for x in operands if x and not (x.is_constant or x.fields)]
        self.calls = [[np.roll(x, call) for x in self.inputs] for call in range(calls)]

    def answers(self, op, oracle):
        """The outputs of each call, in the reference arithmetic."""
        if not (runtime := ORACLES.get(op, "reference")):
            return self.known
        return oracle.run(self.file(op), self.calls, runtime=runtime, keep_state=True)

    def file(self, op, shapes=()):
        """Some runtimes need the outputs' `shapes` to be stored."""
        net = Net()

        def tensor(x):
            if x.blocks:
                scales, size, shape = x.blocks
                x.fields["block_quantization"] = ir.BlockQuantization(
                    tensor(scales), None, size, shape
                )
            if x.is_constant:
                shape = x.fields.get("shape", x.shape)
                return net.tensor(x.type, q=x.q, data=x.value, **{**x.fields, "shape": shape})
            return (net.tensor if x.fields else net.input)(x.type, x.shape, x.q, **x.fields)

        operands = [x and tensor(x) for x in self.operands]
        outputs, inner = (
            tuple(net.tensor(x.type, q=x.q, **x.fields) for x in group)
            for group in (self.outputs, self.intermediates)
        )
        for index, shape in zip(outputs, shapes, strict=False):
            net.tensors[index] = replace(net.tensors[index], shape=shape)
        if op.startswith("CUSTOM"):
            described = {"custom_options": bytes(flexbuffers.Dumps(self.options))}
        else:
            version = 2 if op == "BROADCAST_TO" else 1
            described = {"options": self.options, "intermediates": inner, "version": version}
            described["lacks_option_table"] = self.lacks_option_table
        net.node(op, operands, outputs, **described)
        return file_of(net.returning(*outputs), *self.subgraphs)


class Draw:
    """Random choices. The legacy generator's stream is frozen, which stored answers rely on."""

    def __init__(self, seed, op, kind):
        self.random, self.op, self.kind = np.random.RandomState(seed), op, kind

    def integer(self, low, high):
        return int(self.random.randint(low, high + 1))

    def choice(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self.choice(False, True)

    def between(self, low, high):
        """A float32 value, uniform in its logarithm."""
        return float(np.float32(np.exp(self.random.uniform(np.log(low), np.log(high)))))

    def shape(self, least=1, most=4, largest=6):
        return tuple(self.integer(1, largest) for _ in range(self.integer(least, most)))

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def broadcastable(self, shape):
        tail = shape[self.integer(0, len(shape)) :] if self.flag() else shape
        return tuple(self.choice(size, size, 1) for size in tail)

    def activation(self):
        return self.choice("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")

    def scale(self, near):
        """Often a power of two, since only those put many results on a rounding tie."""
        scale = self.between(near / 4, near * 4)
        return float(2.0 ** np.round(np.log2(scale))) if self.integer(0, 2) == 0 else scale

    def output(self, kind=None, span=8.0, symmetric=False):
        """A tensor without a value, whose real range is about `span` wide."""
        kind = kind or self.kind
        if not kind.startswith("q"):
            return Operand(kind)
        lowest, highest = ir.code_range(ir.DTYPES[kind[1:]])
        zero_point = self.choice(lowest, highest, *[self.integer(lowest, highest)] * 4)
        zero_point = 0 if symmetric or highest > 255 else zero_point
        return Operand(kind[1:], (self.scale(span / (highest - lowest)), zero_point))

    def tensor(self, shape, kind=None, span=8.0, symmetric=False):
        return self.filled(self.output(kind, span, symmetric), shape, span)

    def filled(self, like, shape, span=8.0):
        """Random values of another operand's type. Codes often take their extremes."""
        dtype = ir.DTYPES[like.type]
        if like.q or like.type in ("int8", "uint8"):
            lowest, highest = ir.code_range(dtype)
            margin = (highest - lowest) // 20
            value = self.random.randint(lowest - margin, highest + margin + 1, shape, np.int64)
            value = np.clip(value, lowest, highest)
        elif like.type == "bool":
            value = self.random.randint(0, 2, shape)
        elif "int" in like.type:
            value = self.random.randint(0 if "u" in like.type else -20, 21, shape)
        else:
            value = self.random.uniform(-span / 2, span / 2, shape)
            value = value + 1j * self.random.uniform(-2, 2, shape) if dtype.kind == "c" else value
        return Operand(like.type, like.q, np.asarray(value).astype(dtype))

    def indices(self, shape, size, type="int32"):
        return Operand(type, None, np.asarray(self.random.randint(0, size, shape), type))

    def maybe_constant(self, operand):
        return operand.constant() if self.integer(0, 3) else operand
