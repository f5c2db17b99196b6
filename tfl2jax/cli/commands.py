"""What each command does. Their docstrings are their help."""

import json
import time
import timeit
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tfl2jax
from tfl2jax import InputError, Model, TensorSpec, markup, testing
from tfl2jax.cli import data, exporting
from tfl2jax.model import files
from tfl2jax.quant import Encoding
from tfl2jax.testing import samples
from tfl2jax.testing.parity import as_tuple

_MOST_SHOWN_SAMPLES = 20


def _load(options: Namespace) -> Model:
    outputs = options.outputs and [int(x) if x.isdecimal() else x for x in options.outputs]
    named = "signature", "arithmetic", "float_io", "backends", "options"
    return tfl2jax.load(
        options.model, outputs=outputs, **{name: vars(options)[name] for name in named}
    )


def _inputs(model: Model, options: Namespace) -> tuple[data.Arrays, bool]:
    return data.read_inputs(model, options.inputs, options.mean, options.std)


def _results(model: Model, inputs: data.Arrays) -> Sequence[NDArray[Any]]:
    if model._plan.is_streaming:
        return as_tuple(model.scan(model.init_state(), *inputs)[0])
    return as_tuple(model.predict(*inputs))


def _refuse_overwriting(output: Path, *sources: Path) -> None:
    if output.exists() and any(output.samefile(source) for source in sources):
        raise InputError(f"{str(output)!r} is also an input. Name another file for the output.")


def inspect(options: Namespace) -> None:
    """Describe a file, also one with unsupported ops."""
    described = tfl2jax.inspect(options.model)
    print(json.dumps(described.as_dict(), indent=2) if options.json else described)


def run(options: Namespace) -> None:
    """Run one sample, or many along axis 0 (steps, for a streaming model)."""
    model, output = _load(options), options.output
    if output:
        _refuse_overwriting(output, options.model, *options.inputs)
        if output.suffix.lower() not in (".npz", ".npy")[: 1 + (len(model.outputs) == 1)]:
            raise InputError("The output must end in .npz, or for a single array in .npy.")
    inputs, is_one_call = _inputs(model, options)
    labels = options.labels and data.read_labels(options.labels)
    if is_one_call:
        one = [None if x is None else x[0, ...] for x in inputs]
        results = as_tuple(model.step(model.init_state(), *one)[0])
    else:
        results = _results(model, inputs)
    if output:
        names = {place: name for name, place in model._plan.output_names.items()}
        data.write_arrays(
            output, [names.get(i, s.key) for i, s in enumerate(model.outputs)], results
        )
    titles = [] if data.holds_arrays(options.inputs) else list(map(str, options.inputs))
    for spec, result in zip(model.outputs, results, strict=True):
        print(f"{spec.key!r}: {result.dtype}{list(result.shape)}")
        if (names_of_classes := labels or spec.labels) and result.shape[-1:] == (
            len(names_of_classes),
        ):
            print(_top_labels(spec, result, names_of_classes, titles, options.top))
        elif not output:
            print(np.array2string(result, threshold=200))
    if labels and all(result.shape[-1:] != (len(labels),) for result in results):
        raise InputError(f"No output has a score for each of the {len(labels)} labels.")


def _top_labels(
    spec: TensorSpec, result: NDArray[Any], labels: Sequence[str], titles: Sequence[str], count: int
) -> str:
    rows = result.reshape(-1, len(labels))
    if spec.quantization and result.dtype.kind != "f":
        rows = np.asarray(Encoding(spec.dtype, *spec.quantization).dequantize(rows))
    names = titles if len(titles) == len(rows) else range(min(len(rows), _MOST_SHOWN_SAMPLES))
    table = [
        (name, f"{scores[index]:.4f}", index, labels[index])
        for name, scores in zip(names, rows.astype(float), strict=False)
        for index in np.argsort(-scores, kind="stable")[: max(count, 0)].tolist()
    ]
    rest = f"\nand {len(rows) - len(names)} more samples" * (len(rows) > len(names))
    return markup.text_table([("sample", "score", "class", "label"), *table]) + rest


def check(options: Namespace) -> bool:
    """Compare with the matching runtime, on seeded inputs unless some are given."""
    model, expected = _load(options), None
    if options.expected:
        by_position, by_name = data.read_arrays(options.expected, model._plan.output_names)
        expected = by_name or tuple(by_position)
    inputs = _inputs(model, options)[0] if options.inputs else []
    print(report := testing.compare(model, *inputs, expected=expected, against=options.against))
    return not report.ok


def bench(options: Namespace) -> None:
    """Time the first result, one call, and many samples."""
    start, model = time.perf_counter(), _load(options)
    few = _inputs(model, options)[0] if options.inputs else samples.seeded(model.inputs, 8)
    one, state = samples.first_call(model, few), model.init_state()

    def call() -> object:
        return as_tuple(model.step(state, *one)[0] if model.stateful else model(*one))

    def seconds_for(function: Any) -> float:
        once = min(timeit.repeat(function, number=1, repeat=2))
        return timeit.timeit(function, number=(count := int(options.seconds / once) + 1)) / count

    call()
    first, each = time.perf_counter() - start, seconds_for(call)
    count = (
        int(min(options.seconds / each, 2**27 / (1 + sum(x.nbytes for x in one if x is not None))))
        + 8
    )
    many = [x if x is None else np.resize(x, (count, *x.shape[1:])) for x in few]
    print(f"{options.model.name!r} on {model.backend}")
    print(f"load and first result: {first:.2f} s\none call: {each * 1e6:,.1f} us")
    if many:
        way = "scan" if model._plan.is_streaming else "predict"
        print(f"{way}: {count / seconds_for(lambda: _results(model, many)):,.1f} samples/s")


def export(options: Namespace) -> None:
    """Write a jax.export program that needs only JAX, with a symbolic batch."""
    _refuse_overwriting(options.output, options.model)
    exported = exporting.exported(_load(options), options.platforms)
    is_text = options.output.suffix.lower() in (".mlir", ".txt", ".stablehlo")
    files.write_atomically(
        options.output, exported.mlir_module().encode() if is_text else bytes(exported.serialize())
    )
    print(
        f"({', '.join(map(str, exported.in_avals))}) -> ({', '.join(map(str, exported.out_avals))})"
    )
