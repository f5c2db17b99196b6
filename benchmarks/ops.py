"""Times random one-op models beside their runtime: python -m benchmarks.ops PATTERN

The tests' generators draw them. They are small, so much of a runtime's time is that of its call.
"""

import re
import sys

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tfl2jax
from benchmarks.portable.recording import generators
from benchmarks.timing import race, row
from tfl2jax.testing import parity

CALLS = 500


def in_litert(file, inputs):
    interpreter = Interpreter(model_content=file)
    interpreter.allocate_tensors()
    given, made = interpreter.get_input_details(), interpreter.get_output_details()

    def call():
        for detail, x in zip(given, inputs, strict=True):
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in made]

    return call


def in_micro(file, inputs):
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(file, arena_size=2**20)
    count = len(tfl2jax.inspect(file).outputs)

    def call():
        for place, x in enumerate(inputs):
            interpreter.set_input(x, place)
        interpreter.invoke()
        return [interpreter.get_output(place) for place in range(count)]

    return call


def measure(key):
    (op, kind, _), tests = key, generators()
    case = tests.GENERATORS[key](tests.Draw(0, op, kind))
    model, runtime = tfl2jax.load(file := case.file(op)), tests.ORACLES.get(op)
    call = (in_micro if runtime == "micro" else in_litert)(file, case.inputs)
    many = [np.stack([x] * CALLS) for x in case.inputs]

    def ours():
        results = (
            model.scan(model.init_state(), *many)[0] if model.stateful else model.predict(*many)
        )
        return parity.as_tuple(results)

    def theirs():
        return [np.stack(column) for column in zip(*(call() for _ in range(CALLS)), strict=True)]

    expected = theirs()

    def check(name, results):
        pairs = zip(results, expected, strict=True) if name == "ours" else ()
        assert all(parity.agrees(a.ravel(), b.ravel()) for a, b in pairs), key

    best = race({"ours": (ours, CALLS), "theirs": (theirs, CALLS)}, check)
    return (
        f"{op.removeprefix('CUSTOM:')}, {kind}",
        best["ours"] * 1e6,
        best["theirs"] / best["ours"],
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    row("Op", "µs a call", "vs its runtime", is_heading=True)
    for key in generators().GENERATORS:
        if re.search(sys.argv[1], "-".join(key)) and generators().ORACLES.get(key[0], "reference"):
            row(*measure(key))
