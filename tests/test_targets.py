"""What can be checked of a target on a CPU that lacks it. `.ci/arm` runs Arm's own code."""

import struct
from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_equal, one_in
from generators import Draw, seeds
from generators.formulas import PRIMITIVES
from generators.networks import KINDS, Network
from guarding import TARGETS, generated, needs_target, traced_programs
from test_generated import assert_equals_the_portable_rules
from test_transformers import dense

from tfl2jax.codegen import assembly, instructions, regions, targets
from tfl2jax.kernels import Factor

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

    with jax.enable_x64(True), traced_programs() as traced:
        generated(everything, target).trace(x, x, x)
    ((program, _),) = traced
    kernels = program.compile(1, [False] * 3).kernels.values()
    assert kernels and not any(map(undefined_symbols, kernels))


@pytest.mark.parametrize("target", targets.TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blocks_of_narrow_weights_compile(bits, target):
    w, scales = Factor(np.ones((70, 64), np.int8), bits=bits), np.ones((70, 2), np.float16)

    def multiply(kernels, x):
        return [kernels.matmul_in_blocks(Factor(x, 3), w, scales)]

    with traced_programs() as traced, jax.numpy_rank_promotion("allow"):
        generated(multiply, target).trace(w.values[0])
    ((program, _),) = traced
    kernels = program.compile(7, [True]).kernels.values()
    assert kernels and not any(map(undefined_symbols, kernels))


def _dot_in_portable_code(code, target, name, sums, *factors):
    sides = (code.cast("bitcast", side, "i8", 4 * target.lanes) for side in factors)
    extensions = "sext" if ".sdot." in name else "zext", "sext"
    each = code.binary("mul", *map(code.cast, extensions, sides, ["i32"] * 2))
    for place in range(4):
        sums = code.binary("add", sums, code.shuffle(each, None, range(place, each.lanes, 4)))
    return sums


@pytest.fixture(
    params=[targets.AVX512_VNNI, targets.AVX_VNNI, targets.DOTPROD], ids=lambda x: x.name
)
def imitation(request, monkeypatch):
    """A target's tiles, packing and biases, on AVX2, with its byte products spelt out."""
    if targets.AVX2 not in TARGETS:
        pytest.skip("this CPU lacks AVX2")
    real, of_target = request.param, instructions._of_target
    target = replace(
        targets.AVX2, name=real.name, dot_bytes=real.dot_bytes, dot_offset=real.dot_offset
    )
    if real.lanes != target.lanes:
        absent = dict.fromkeys(["narrow_words", "narrow_halves", "multiply_pairs"])
        shape = {name: getattr(real, name) for name in ("lanes", "registers", "has_masks")}
        target = replace(target, **shape, **absent)
        monkeypatch.setattr(instructions, "pinned", lambda _, __, x: x)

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
@pytest.mark.exhaustive
def test_a_product_on_an_imitation(name, kind, imitation):
    for seed in seeds((name, kind), weight=0.5):
        network = Network(Draw(seed, "", kind))
        network.grow(name)
        assert_equals_the_portable_rules(network, seed, [imitation])


@pytest.mark.parametrize("name", ["attention", "reduction", "rearrange", "softmax"])
def test_rows_and_squares_on_an_imitation(name, imitation):
    for seed in seeds(name, weight=0.5):
        network = Network(d := Draw(seed, "", "float32"), (1, 3, d.choice(5, 19), d.choice(40, 70)))
        network.grow(name)
        assert_equals_the_portable_rules(network, seed, [imitation])


@pytest.mark.parametrize(
    ("type", "scheme"), one_in(4, product(["int8", "int2", "int4"], ["static", "hybrid", "blocks"]))
)
@pytest.mark.exhaustive
def test_narrow_weights_on_an_imitation(type, scheme, imitation):
    for seed in seeds((type, scheme), weight=0.5):
        d = Draw(seed, "", "qint8" if scheme == "static" else "float32")
        assert_equals_the_portable_rules(dense(d, type, scheme, 3, 64, 33), seed, [imitation])


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64"])
def test_a_row_of_any_length_moves_in_pieces(dtype):
    rows = [np.arange(count).astype(dtype) for count in (*range(1, 18), 31)]
    negated = generated(lambda _, *rows: [-x for x in rows], replace(TARGETS[-1], has_masks=False))
    with jax.enable_x64(True):
        assert_equal(tuple(negated(*rows)), tuple(-x for x in rows))
