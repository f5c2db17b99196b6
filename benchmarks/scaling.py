"""Times what does not depend on a model's arithmetic: python -m benchmarks.scaling [MODEL...]

That is the overhead of a call, loading with a cold and a warm compilation cache, and memory.
"""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import tfl2jax
from benchmarks.checking import Timed, check_first
from benchmarks.timing import in_fresh_process, peak_bytes, race, row
from tests.building import Net, dense_net, file_of
from tfl2jax.testing import running, samples

CALLS = 5000


def overhead():
    """Seconds that a call of a tiny model takes beyond the same sum in a bare jitted function."""
    w, b, x = np.ones((4, 4), np.float32), np.ones(4, np.float32), np.ones((1, 4), np.float32)

    def repeated(function):
        return lambda: [function(x).block_until_ready() for _ in range(CALLS)], CALLS

    model, bare = tfl2jax.load(file_of(dense_net(w, b))), jax.jit(lambda x: x @ w + b)
    timed = Timed(model, [x[None]])

    def keep(name, results):
        if name == "model":
            timed.keep(running.ONE_BY_ONE, np.stack(results))

    times = race({"model": repeated(model), "bare": repeated(bare)}, keep)
    timed.check()
    return times["model"] - times["bare"]


def residual_chain(ops, type):
    """Blocks of a dense layer, a sigmoid and a sum, each with weights and scales of its own."""
    random, net, is_float = np.random.default_rng(0), Net(), type == "float32"

    def encoding(zero_point=0):
        return None if is_float else (random.uniform(0.02, 0.03), zero_point)

    x = net.input(type, (1, 64), encoding())
    for _ in range(ops // 3):
        w = net.constant(random.uniform(-9, 9, (64, 64)), type, q=encoding())
        y = net.add("FULLY_CONNECTED", x, w, None, shape=(1, 64), q=encoding(3))
        y = net.add("LOGISTIC", y, shape=(1, 64), q=None if is_float else (1 / 256, -128))
        x = net.add("ADD", x, y, shape=(1, 64), q=encoding(-5))
    return file_of(net.returning(x))


def irregular_chain(ops):
    """Dense layers and sigmoids in int8, whose widths never repeat in a way that makes a loop."""
    random, net, width = np.random.default_rng(0), Net(), 64
    x = net.input("int8", (1, width), (0.02, 0))
    for outputs in random.integers(8, 200, ops // 2).tolist():
        w = net.constant(random.uniform(-9, 9, (outputs, width)), "int8", q=(0.02, 0))
        x = net.add("FULLY_CONNECTED", x, w, None, shape=(1, outputs), q=(0.03, 3))
        x, width = net.add("LOGISTIC", x, shape=(1, outputs), q=(1 / 256, -128)), outputs
    return file_of(net.returning(x))


def new_length():
    """Seconds to the result for a second length of audio, in ten int8 convolutions over time."""
    random, net, depth = np.random.default_rng(0), Net(), 1
    x = net.input("int8", (1, 1, None, depth), (0.02, 0))
    for layer, outputs in enumerate(np.repeat([16, 32, 48, 64, 96], 2).tolist()):
        w = net.constant(random.uniform(-9, 9, (outputs, 1, 3, depth)), "int8", q=(0.02, 0))
        bias = net.constant(np.zeros(outputs), "int32", q=(0.02**2, 0))
        window = {"padding": "SAME", "stride_h": 1, "stride_w": 1 + layer % 2}
        x = net.add("CONV_2D", x, w, bias, shape=(1, 1, None, outputs), q=(0.02, 0), **window)
        depth = outputs
    model = tfl2jax.load(file_of(net.returning(x)))
    for length in (16000, 21345):
        audio, start = random.integers(-128, 128, (1, 1, length, 1), np.int8), time.perf_counter()
        outputs = jax.block_until_ready(model(audio))
        seconds = time.perf_counter() - start
    check_first(model, [audio[None]], outputs)
    return seconds


def gigabyte(scheme):
    """Sixteen dense layers of 64 MiB each."""
    random, net = np.random.default_rng(0), Net()
    size, q = (4096 if scheme == "float32" else 8192), ((0.02, 0) if scheme == "int8" else None)
    x = net.input("int8" if q else "float32", (1, size), q)
    for _ in range(16):
        codes = random.integers(-127, 128, (size, size), np.int8)
        w = (
            net.constant(codes * np.float32(2e-4), "float32")
            if scheme == "float32"
            else net.constant(codes, q=(1e-4, 0))
        )
        if scheme == "weight-only":
            w = net.add("DEQUANTIZE", w, type="float32", shape=(size, size))
        x = net.add("FULLY_CONNECTED", x, w, None, shape=(1, size), q=q)
    return file_of(net.returning(x))


def write(path, build, *arguments):
    path.write_bytes(build(*arguments))


def first_result(path, options=None):
    """Its seconds, and the peak memory once `predict` has run too, both beyond JAX's own."""
    jax.jit(lambda x: x + 1)(np.zeros(4))
    before, start = peak_bytes(), time.perf_counter()
    model = tfl2jax.load(path, options=options)
    inputs = samples.seeded(model.inputs, 2)
    outputs = jax.block_until_ready(model(*(x[0] for x in inputs)))
    seconds = time.perf_counter() - start
    if not options:
        model.predict(*inputs, progress=False)
    peak = peak_bytes() - before
    check_first(model, inputs, outputs)
    return seconds, peak


def main(paths, folder):
    print(f"Overhead of a call: {in_fresh_process(overhead) * 1e6:.1f} µs")
    print(f"A new length of audio: {in_fresh_process(new_length):.2f} s\n")
    for type in ("float32", "int8"):
        for ops in (1500, 6000):
            paths.append(folder / f"{ops} ops, {type}")
            write(paths[-1], residual_chain, ops, type)
    paths.append(folder / "1500 ops, int8, irregular")
    write(paths[-1], irregular_chain, 1500)
    row("Model", "First result, s", "With a warm cache, s", is_heading=True)
    options = {"cached-network-filepath": folder / "cache", "save-cached-network": True}
    for path in paths:
        row(path.name, *(in_fresh_process(first_result, path, options)[0] for _ in range(2)))
    print()
    row("Weights of 1 GiB", "First result, s", "Peak memory over file size", is_heading=True)
    for scheme in ("float32", "int8", "hybrid", "weight-only"):
        in_fresh_process(write, path := folder / "large", gigabyte, scheme)
        seconds, peak = in_fresh_process(first_result, path)
        row(scheme, seconds, peak / path.stat().st_size)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(list(map(Path, sys.argv[1:])), Path(scratch))
