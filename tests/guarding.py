"""Runs generated programs between pages that may not be touched, where a stray access is fatal."""

import contextlib
import ctypes
import functools
import mmap
from unittest import mock

import jax
import numpy as np
import pytest

from tfl2jax.codegen import Region, arena, assembly, loader, programs, targets, usable_target

PAGE = mmap.PAGESIZE
_PROT_NONE = 0
_Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 7)

TARGETS = [target for target in targets.TARGETS if target.features <= targets.host_features()]
needs_target = pytest.mark.skipif(not targets.best(), reason="no code is generated for this CPU")


def limited_to(target):
    return mock.patch.object(targets, "host_features", return_value=target.features)


def skip_unless_it_compiles(target):
    if target.has_matrix_unit and target.architecture != assembly.host_architecture():
        pytest.skip("AMX is inline assembly, which llvmlite only parses for the host")


def generated(function, target, threads=1):
    """`function(kernels, *arrays)`, which returns a list, as one region."""

    def call(*arrays):
        region = Region(target, threads)
        results = region.take(functools.partial(function, region.kernels), arrays)
        assert results, "generated code does not cover it"
        return region.run(results)

    return jax.jit(call)


@contextlib.contextmanager
def traced_programs():
    """A list of each program that is traced, with its constants."""
    usable_target()  # Its self-test is a program too.
    seen, take_constants = [], programs.Program.take_constants

    def record(program):
        seen.append((program, constants := take_constants(program)))
        return constants

    with mock.patch.object(programs.Program, "take_constants", record):
        yield seen


class Fenced:
    """Stretches of memory, each of which starts or ends at a guard page."""

    def __init__(self, sizes, at_end):
        self.offsets, guards = [], [0]
        for size, is_at_end in zip(sizes, at_end, strict=True):
            start = guards[-1] + PAGE
            guards.append(start + -(-size // PAGE) * PAGE)
            self.offsets.append(guards[-1] - size if is_at_end else start)
        self.memory = np.frombuffer(mmap.mmap(-1, guards[-1] + PAGE), np.uint8)
        self.parts = [self.memory[at : at + n] for at, n in zip(self.offsets, sizes, strict=True)]
        for guard in guards:
            address = ctypes.c_void_p(self.memory.ctypes.data + guard)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(PAGE), _PROT_NONE) == 0


def _with_fenced_scratch(program, tile, is_batched, random):
    """The program with each scratch buffer on pages of its own, and those pages."""
    placed = []

    def place(_, sizes):
        padded = [arena.with_slack(size) for size in sizes.values()]
        placed.append(fenced := Fenced(padded, random.random(len(sizes)) < 0.7))
        return arena.Arena(dict(zip(sizes, fenced.offsets, strict=True)), fenced.memory.size)

    with mock.patch.object(arena, "place", place):
        return program.compile(tile, is_batched), placed[-1]


def _outputs(program, compiled, scratch, base, operands, *, at_end, litter):
    """Of two tiles. Whatever the program has to write first holds `litter`."""
    given = [x.view(np.uint8).ravel() for x in operands]
    sizes = [x.size for x in given] + [2 * compiled.tile * x.nbytes for x in program.outputs]
    buffers = Fenced(sizes, [at_end] * len(sizes))
    outputs = buffers.parts[len(given) :]
    for part, values in zip(buffers.parts, given, strict=False):
        part[:] = values
    for part in (*outputs, *scratch.parts):
        part[:] = litter
    for operand, result in program.aliases.items():
        outputs[result][:] = given[operand - len(program.inputs)]
    pointers = np.uintp([part.ctypes.data for part in buffers.parts])
    linked, run = loader.Linked(compiled.table, compiled.kernels), _Entry(loader.start().run)
    memory = pointers.ctypes.data, base.ctypes.data
    for done in range(2):
        run(linked.table, linked.kernels, *memory, done * compiled.tile, done, 0)
    for part, values in zip(buffers.parts, given, strict=False):
        assert np.array_equal(part, values), "an operand was written to"
    return [part.view(x.dtype) for part, x in zip(outputs, program.outputs, strict=True)]


def assert_stays_in_bounds(program, constants, seed):
    """Also that its results depend neither on the arena's layout, nor on what memory held."""
    random, operands = np.random.default_rng(seed), list(constants)
    is_batched = (random.random(len(program.inputs)) < 0.8).tolist()
    is_batched[random.integers(len(is_batched))] = True
    is_batched = [flag or place in program.aliases for place, flag in enumerate(is_batched)]
    tile = int(random.choice([1, 1, 2, 3, 7]))
    for x, flag in zip(program.inputs, is_batched, strict=True):
        size = x.size * (2 * tile if flag else 1)
        if x.dtype.kind == "f":
            operands.append(random.normal(size=size).astype(x.dtype))
        else:
            operands.append(np.frombuffer(random.bytes(size * x.dtype.itemsize), x.dtype))
    compiled = program.compile(tile, is_batched)
    whole = Fenced([compiled.arena_bytes], [True])
    usual = _outputs(program, compiled, whole, whole.parts[0], operands, at_end=False, litter=0x55)
    compiled, apart = _with_fenced_scratch(program, tile, is_batched, random)
    fenced = _outputs(program, compiled, apart, apart.memory, operands, at_end=True, litter=0xFF)
    for ours, theirs in zip(fenced, usual, strict=True):
        np.testing.assert_array_equal(ours, theirs)
