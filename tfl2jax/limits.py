"""How much a file may ask for. A few bytes could otherwise take all memory, or all day."""

import math
from collections.abc import Sequence
from typing import Any

from tfl2jax.errors import LimitError

OPS = 200_000
"""In a file, and in an entry point with each call of a subgraph written out."""
TENSORS = 1_000_000
"""Also the entries of any other list in a file."""
SUBGRAPHS = 20_000
NESTING = 12
RANK = 32
TENSOR_BYTES = 2**31
"""Of a tensor that the file does not store."""
GROWTH = 2**10
"""A result may be larger than that while it is at most this many times its operands."""
UNSTORED_BYTES = 2**30
"""Of all sparse constants and variables together, and of what compressed files unpack to."""
FOLDED_BYTES = 2**27
"""Past this, weights stay as small as they are stored, and each call unpacks them."""
PADDED_PIXELS = 2**22
"""Of a small picture under a large window."""
STRIDES = 2**16
"""The product of a window's strides."""
STRINGS = 2**22
"""Of the n-grams of one text."""
ITERATIONS = 2**26
"""A loop that runs longer is taken never to end."""
UNROLLED_ITERATIONS = 2**14


def check(amount: int, limit: int, what: str) -> None:
    """`what` has a `{}` for the amount."""
    if amount > limit:
        raise LimitError(f"{what.format(f'{amount:,}')}, and the limit is {limit:,}.")


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def size_in_bytes(shape: Sequence[Any], dtype: Any) -> int:
    """An empty axis counts as 1, since NumPy lays out the others. So does a symbolic one."""
    return int(math.prod(max(n, 1) for n in shape if isinstance(n, int)) * dtype.itemsize)


def check_result(shape: Sequence[Any], dtype: Any, operand_bytes: int = 0) -> None:
    limit = max(TENSOR_BYTES, GROWTH * operand_bytes)
    check(size_in_bytes(shape, dtype), limit, "it would make a tensor of {} bytes")
