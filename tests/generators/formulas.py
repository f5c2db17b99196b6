"""Random graphs of JAX's elementwise primitives, each with its meaning in NumPy."""

import functools
from typing import NamedTuple

import numpy as np
from jax import lax

SIZE = 67
TYPES = [np.dtype(name) for name in "? i1 u1 i2 u2 i4 i8 f4 f8".split()]
FLOATS = [0, -0.0, 0.5, -0.5, 1.5, 2.5, 0.49999997, 127.5, 255.5, -129, 2**31, -(2**31), 2**63]
SPECIAL = [np.nan, np.inf, -np.inf, 3e38]


def _shift(function, x, amount):
    is_inside = (amount >= 0) & (amount < 8 * x.itemsize)
    all_out = 0 * x if function is np.left_shift else x >> 8 * x.itemsize - 1
    return np.where(is_inside, function(x, np.where(is_inside, amount, 0)), all_out)


def _quotient(a, b):
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, -1, (a - np.fmod(a, b).astype(np.int64)) // b).astype(a.dtype)


def _round_away(x):
    return np.where(abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


def _cast(dtype, x):
    if x.dtype.kind != "f" or dtype.kind in "fb":
        return x.astype(dtype)
    info = np.iinfo(dtype)
    clipped = [min(max(value, info.min), info.max) for value in np.nan_to_num(x).tolist()]
    return np.array(list(map(int, clipped)), dtype)


class Primitive(NamedTuple):
    in_jax: object
    in_numpy: object
    arity: int
    kinds: str
    """Of the types that it takes. A "4" stands for int32 alone."""


_EVEN = lax.RoundingMethod.TO_NEAREST_EVEN
PRIMITIVES = [
    *[Primitive(lax.add, np.add, 2, "iuf")] * 6,
    *[Primitive(lax.sub, np.subtract, 2, "iuf")] * 2,
    *[Primitive(lax.mul, np.multiply, 2, "iuf")] * 2,
    *[Primitive(lax.min, np.minimum, 2, "iuf"), Primitive(lax.max, np.maximum, 2, "iuf")] * 2,
    *[Primitive(lax.shift_left, functools.partial(_shift, np.left_shift), 2, "iu")] * 2,
    *[Primitive(lax.shift_right_arithmetic, functools.partial(_shift, np.right_shift), 2, "i")] * 3,
    Primitive(lax.clamp, lambda low, x, high: np.minimum(np.maximum(x, low), high), 3, "iuf"),
    Primitive(lax.div, _quotient, 2, "4f"),
    Primitive(lax.rem, lambda a, b: np.where(b == 0, a, np.fmod(a, b)), 2, "4"),
    Primitive(lax.mulhi, lambda a, b: np.int32(a.astype(np.int64) * b >> 32), 2, "4"),
    Primitive(lax.clz, lambda x: np.int32(32 - np.frexp(x.astype(np.uint32))[1]), 1, "4"),
    Primitive(lax.bitwise_and, np.bitwise_and, 2, "biu"),
    Primitive(lax.bitwise_or, np.bitwise_or, 2, "biu"),
    Primitive(lax.bitwise_xor, np.bitwise_xor, 2, "biu"),
    Primitive(lax.bitwise_not, np.invert, 1, "biu"),
    Primitive(lax.neg, np.negative, 1, "if"),
    Primitive(lax.abs, np.abs, 1, "if"),
    Primitive(lax.sign, lambda x: np.where(x == 0, x, np.sign(x)), 1, "if"),
    Primitive(lax.sqrt, np.sqrt, 1, "f"),
    Primitive(lax.floor, np.floor, 1, "f"),
    Primitive(lax.ceil, np.ceil, 1, "f"),
    Primitive(lax.round, _round_away, 1, "f"),
    Primitive(functools.partial(lax.round, rounding_method=_EVEN), np.rint, 1, "f"),
    Primitive(lax.lt, np.less, 2, "iuf"),
    Primitive(lax.ge, np.greater_equal, 2, "iuf"),
    Primitive(lax.eq, np.equal, 2, "biuf"),
    Primitive(lax.ne, np.not_equal, 2, "biuf"),
]
_SELECT = Primitive(lax.select, np.where, 3, "")


def _values(d, dtype, size):
    """Ordinary ones, or with those at which arithmetic wraps round, saturates or ties."""
    if dtype.kind == "b":
        return d.random.rand(size) < 0.5
    if dtype.kind == "f":
        ordinary = d.random.randint(-4000, 4000, size) / d.choice(1, 8, 1024)
        corners = FLOATS + SPECIAL * d.flag()
    else:
        reach, info = 2 ** d.choice(2, 3, 3, 5, 8, 15, 30), np.iinfo(dtype)
        ordinary = d.random.randint(d.choice(0, -reach), reach, size)
        corners = [0, 1, -1, 31, 32, info.min, info.min + 1, info.max - 1, info.max]
    is_corner = d.random.rand(size) < d.choice(0, 0.1, 0.5)
    return np.where(is_corner, d.random.choice(corners, size), ordinary).astype(dtype)


class Formula:
    """`values` holds what each step should give. A step without a primitive is a leaf."""

    def __init__(self, d, length, *, fuses_products=False):
        """Where a float product may be fused with a sum, only exact ones are drawn."""
        self.d, self.values, self.steps, self.inputs = d, [], [], {}
        self._fuses_products = fuses_products
        with np.errstate(all="ignore"):
            last = self._input(d.choice(*TYPES))
            while len(self.steps) < length:
                last = self._grown(last if d.integer(0, 4) else d.choice(*self._varying()))

    def _varying(self):
        return [place for place, step in enumerate(self.steps) if step or place in self.inputs]

    def _leaf(self, value):
        self.values.append(value)
        self.steps.append(None)
        return len(self.steps) - 1

    def _input(self, dtype):
        place = self._leaf(_values(self.d, dtype, SIZE))
        self.inputs[place] = self.values[place]
        return place

    def _operand(self, dtype):
        earlier = [place for place in self._varying() if self.values[place].dtype == dtype]
        if (way := self.d.integer(0, 5)) < 4:
            return self._leaf(np.resize(_values(self.d, dtype, SIZE if way == 0 else 1), SIZE))
        return self.d.choice(*earlier) if earlier and way == 4 else self._input(dtype)

    def _apply(self, primitive, operands):
        place = self._leaf(primitive.in_numpy(*(self.values[x] for x in operands)))
        self.steps[place] = primitive.in_jax, operands
        return place

    def _grown(self, x):
        d, dtype = self.d, self.values[x].dtype
        if d.integer(0, 4) == 0:
            new = d.choice(*TYPES, *[np.dtype(np.int32)] * 8)
            in_jax = functools.partial(lax.convert_element_type, new_dtype=new)
            return self._apply(Primitive(in_jax, functools.partial(_cast, new), 1, ""), [x])
        if dtype.kind == "b" and d.flag():
            new = d.choice(*TYPES)
            return self._apply(_SELECT, [x, self._operand(new), self._operand(new)])
        kinds = {dtype.kind, "4" if dtype == np.int32 else ""}
        primitive = d.choice(*[p for p in PRIMITIVES if kinds & set(p.kinds)])
        if self._fuses_products and dtype.kind == "f" and primitive.in_jax is lax.mul:
            return self._apply(primitive, [x, self._leaf(np.full(SIZE, -0.5, dtype))])
        operands = [self._operand(dtype) for _ in range(primitive.arity - 1)]
        operands.insert(d.choice(0, 0, len(operands)), x)
        return self._apply(primitive, operands)

    def __call__(self, *inputs):
        """Every step's value, in JAX."""
        values = self.values.copy()
        for place, x in zip(self.inputs, inputs, strict=True):
            values[place] = x
        for place, step in enumerate(self.steps):
            if step:
                values[place] = step[0](*(values[x] for x in step[1]))
        return values
