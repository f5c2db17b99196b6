"""What can be checked of a target on a CPU that lacks it. `.ci/arm` runs Arm's own code."""

import struct
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_equal
from generators import Draw, seeds
from generators.formulas import PRIMITIVES
from generators.networks import KINDS, Network
from guarding import TARGETS, generated, needs_target
from test_generated import assert_equals_the_portable_rules

from tfl2jax.codegen import assembly, instructions, regions, targets

pytestmark = needs_target

_SYMBOL_TABLE = 2


def undefined_symbols(elf):
    (start,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", elf[start : start + 64 * count]))
    ((_, at, size, link),) = (section for section in sections if section[0] == _SYMBOL_TABLE)
    names = elf[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", elf[at : at + size])
    return {names[n : names.index(0, n)].decode() for n, section in symbols if n and not section}


def test_a_call_of_a_library_would_be_seen():
    text = "define float @f(float %x) {\n%y = call float @llvm.sin.f32(float %x)\nret float %y\n}"
    assert undefined_symbols(assembly.object_code(text)) == {"sinf"}


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("target", targets.TARGETS, ids=lambda target: target.name)
def test_no_instruction_becomes_a_call_of_a_library(target, dtype):
    """Linking would end the process if the function were absent."""
    x, kinds = np.ones(19, dtype), {np.dtype(dtype).kind, "4" if dtype == "int32" else ""}
    primitives = [p for p in dict.fromkeys(PRIMITIVES) if kinds & set(p.kinds)]

    def everything(_, *inputs):
        results = [p.in_jax(*inputs[: p.arity]) for p in primitives]
        results += [inputs[0].astype(new) for new in ("i1", "i4", "i8", "f4", "f8")]
        bounded = [inputs[0].astype(np.int8).astype(new) * 0.3 for new in ("f4", "f8")]
        return [*results, *(jnp.rint(real).astype(np.int32) for real in bounded)]

    def record(*arguments, object_code=assembly.object_code):
        objects.append(object_code(*arguments))
        return objects[-1]

    objects = []
    with jax.enable_x64(True), mock.patch.object(assembly, "object_code", record):
        generated(everything, target).lower(x, x, x)
    kernels = [code for code in objects if b"take_arena" not in code]
    assert kernels
    assert all(name.startswith("kernel") for x in kernels for name in undefined_symbols(x))


def _dot_in_portable_code(code, target, name, sums, *factors):
    sides = (code.cast("bitcast", side, "i8", 4 * target.lanes) for side in factors)
    extensions = "sext" if ".sdot." in name else "zext", "sext"
    each = code.binary("mul", *map(code.cast, extensions, sides, ["i32"] * 2))
    for place in range(4):
        sums = code.binary("add", sums, code.shuffle(each, None, range(place, each.lanes, 4)))
    return sums


@pytest.fixture(params=[targets.AVX_VNNI, targets.DOTPROD], ids=lambda target: target.name)
def imitation(request, monkeypatch):
    """A target's tiles, packing and biases, on AVX2, with its byte products spelt out."""
    if targets.AVX2 not in TARGETS:
        pytest.skip("this CPU lacks AVX2")
    real, of_target = request.param, instructions._of_target
    target = replace(
        targets.AVX2, name=real.name, dot_bytes=real.dot_bytes, dot_offset=real.dot_offset
    )
    if real.architecture == targets.ARM:
        absent = dict.fromkeys(["narrow_words", "narrow_halves", "multiply_pairs"])
        target = replace(target, registers=real.registers, has_masks=False, **absent)

    def spelt_out(code, name, operands, *result):
        if name != real.dot_bytes:
            return of_target(code, name, operands, *result)
        return _dot_in_portable_code(code, target, name, *operands)

    monkeypatch.setattr(instructions, "_of_target", spelt_out)
    monkeypatch.setattr(targets, "TARGETS", [target])
    monkeypatch.setattr(regions, "FEWEST_VALUES", 0)
    return target


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("name", ["convolution", "grouped", "depthwise", "transposed", "dense"])
def test_a_product_on_an_imitation(name, kind, imitation):
    for seed in seeds((name, kind), weight=0.5):
        network = Network(Draw(seed, "", kind))
        network.grow(name)
        assert_equals_the_portable_rules(network, seed, [imitation])


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64"])
def test_a_row_of_any_length_moves_in_pieces(dtype):
    rows = [np.arange(count).astype(dtype) for count in (*range(1, 18), 31)]
    negated = generated(lambda _, *rows: [-x for x in rows], replace(TARGETS[-1], has_masks=False))
    with jax.enable_x64(True):
        assert_equal(tuple(negated(*rows)), tuple(-x for x in rows))
