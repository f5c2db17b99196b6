"""What each command does. Their docstrings are their help."""

import json
import sys
import time
import timeit
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tfl2jax
from tfl2jax import InputError, Model, TensorSpec, markup, testing
from tfl2jax.api.model import plan_of
from tfl2jax.cli import arrays, exporting, tables
from tfl2jax.cli.inputs import Inputs, holds_values, read_inputs
from tfl2jax.media import finding, sounds
from tfl2jax.media.labels import read_labels
from tfl2jax.media.predicting import FileRun, reader_for
from tfl2jax.media.rows import real_values
from tfl2jax.model import files
from tfl2jax.testing import recordings, samples
from tfl2jax.testing.parity import as_tuple
from tfl2jax.testing.report import check_report_name

_MOST_SHOWN_SAMPLES, _SHOWN_LABELS = 20, 5
_MOST_TIMED_BYTES = 2**27
_FEWEST_TIMED_SAMPLES = 8


def _load(options: Namespace) -> Model:
    inputs, outputs = (
        names and [int(x) if x.isdecimal() else x for x in names]
        for names in (options.first, options.outputs)
    )
    named = "member", "signature", "arithmetic", "float_io", "backends", "options"
    others = {name: vars(options)[name] for name in named}
    return tfl2jax.load(options.model, inputs=inputs, outputs=outputs, **others)


def _inputs(model: Model, options: Namespace) -> Inputs:
    return read_inputs(model, options.inputs, options.mean, options.std)


def _results(model: Model, inputs: Inputs) -> Iterator[Sequence[NDArray[Any]]]:
    """The outputs, in at least one part."""
    if inputs.is_one_call:
        one = [None if x is None else x[0, ...] for x in inputs.whole()]
        yield as_tuple(model.step(model.init_state(), *one)[0])
    elif plan_of(model).is_streaming:
        state = model.init_state()
        for batch in inputs.batches:
            outputs, state = model.scan(state, *batch)
            yield as_tuple(outputs)
    elif inputs.titles:
        yield from map(as_tuple, model.predict_iter(map(tuple, inputs.batches)))
    else:
        batch = inputs.whole()
        parts = model.predict_iter(*batch) if _count(batch) else [model.predict(*batch)]
        yield from map(as_tuple, parts)


def _count(batch: arrays.Arrays) -> int:
    """The number of samples. `predict` refuses inputs that do not agree on it."""
    return max((len(np.atleast_1d(x)) for x in batch if x is not None), default=1)


def _refuse_overwriting(output: Path, *sources: Path) -> None:
    if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
        raise InputError(f"{str(output)!r} is also an input. Name another file for the output.")


def inspect(options: Namespace) -> None:
    """Describe a file, also one with unsupported ops."""
    described = tfl2jax.inspect(options.model, member=options.member)
    print(json.dumps(described.as_dict(), indent=2) if options.json else described)


def run(options: Namespace) -> bool:
    """Run one sample or many, or turn a folder of pictures or sound into a table."""
    model, output = _load(options), options.output
    is_table = output and output.suffix.lower() in (".csv", ".jsonl")
    if is_table or any(map(_asks_for_a_table, options.inputs)):
        return _run_files(model, options)
    if options.threshold or options.sample_rate:
        raise InputError(
            "--threshold and --sample-rate are for tables. Name a folder, or a .csv output."
        )
    _run_arrays(model, options)
    return False


def _asks_for_a_table(path: Path) -> bool:
    return path.is_dir() or finding.is_pattern(path) or path.suffix.lower() in sounds.SUFFIXES


def _run_files(model: Model, options: Namespace) -> bool:
    """Whether any file could not be read."""
    output, sources = options.output, options.inputs
    if not sources or any(map(holds_values, sources)):
        raise InputError(
            "A table is made of pictures or sound. For arrays, write a .npy or .npz file."
        )
    if output and output.suffix.lower() not in tables.WRITERS:
        raise InputError(f"The output for these files must end in {', '.join(tables.WRITERS)}.")
    reader = reader_for(model, options.mean, options.std, options.sample_rate)
    source = sources if sources[1:] else sources[0]
    files_run = FileRun(model, source, reader, options.top, options.threshold, options.labels)
    if output:
        _refuse_overwriting(output, options.model, *filter(None, [options.labels]), *sources)
        _check_folder(output)
    unread = 0
    with (
        tables.WRITERS[output.suffix.lower()](output, files_run)
        if output
        else tables.printed() as write
    ):
        for row in files_run.rows(progress=None if output else False):
            write(row)
            unread += "error" in row
    if unread:
        print(
            f"{unread:,} of {len(files_run.paths):,} files could not be read. Their rows say why.",
            file=sys.stderr,
        )
    return bool(unread)


def _run_arrays(model: Model, options: Namespace) -> None:
    output, top = options.output, _SHOWN_LABELS if options.top is None else options.top
    if output:
        _refuse_overwriting(output, options.model, *options.inputs)
        _check_output(output, len(model.outputs))
    inputs = _inputs(model, options)
    labels = options.labels and read_labels(options.labels)
    names = plan_of(model).output_keys
    with arrays.spooled(names, _results(model, inputs), output and output.parent) as results:
        if output:
            arrays.write_arrays(output, results)
        for spec, result in zip(model.outputs, results, strict=True):
            print(f"{spec.key!r}: {result.dtype}{list(result.shape)}")
            classes = labels or spec.labels
            if classes and result.shape[-1:] == (len(classes),):
                print(_top_labels(spec, result.mapped(), classes, inputs.titles, top))
            elif not output:
                print(np.array2string(result.mapped(), threshold=200))
    if labels and all(result.shape[-1:] != (len(labels),) for result in results):
        raise InputError(
            f"No output has a score for each of the {len(labels)} labels in "
            f"{str(options.labels)!r}. It needs one line for each class, and no others."
        )


def _check_output(output: Path, count: int) -> None:
    """Before the work is done, not after."""
    if output.suffix.lower() not in ((".npz", ".npy") if count == 1 else (".npz",)):
        raise InputError("The output must end in .npz, or for a single array in .npy.")
    _check_folder(output)


def _check_folder(output: Path) -> None:
    if not output.parent.is_dir():
        raise InputError(f"There is no folder {str(output.parent)!r} to write to.")


def _top_labels(
    spec: TensorSpec, result: NDArray[Any], labels: Sequence[str], titles: Sequence[str], count: int
) -> str:
    rows = result.reshape(-1, len(labels))
    names = titles if len(titles) == len(rows) else range(min(len(rows), _MOST_SHOWN_SAMPLES))
    table: list[Sequence[object]] = [("sample", "score", "class", "label")]
    for name, row in zip(names, rows, strict=False):
        scores = real_values(spec, row).astype(float)
        best = np.argsort(-scores, kind="stable")[:count].tolist()
        table += [(name, f"{scores[index]:.4f}", index, labels[index]) for index in best]
    rest = f"\nand {len(rows) - len(names)} more samples" * (len(rows) > len(names))
    return markup.text_table(table) + rest


def check(options: Namespace) -> bool:
    """Compare with the matching runtime, on seeded inputs unless some are given."""
    model = _load(options)
    if options.report:
        check_report_name(options.report)
        _check_folder(options.report)
        _refuse_overwriting(options.report, options.model, *options.inputs, *options.expected or ())
    expected = options.expected and _expected(model, options.expected)
    inputs = _inputs(model, options).whole() if options.inputs else []
    others = {name: vars(options)[name] for name in ("against", "atol", "rtol")}
    print(report := testing.compare(model, *inputs, expected=expected, **others))
    if options.report:
        report.save(options.report)
    return not report.ok


def _expected(model: Model, paths: Sequence[Path]) -> Any:
    """One file for each output goes by position. Other files go by their names."""
    if any(path.suffix.lower() == ".npz" for path in paths):
        outputs = plan_of(model).output_names
        by_position, by_name = arrays.read_arrays(
            paths, {**dict.fromkeys(model.tensors, 0), **outputs}
        )
        if by_position and by_name:
            raise InputError("Give the expected outputs either all by name or all by position.")
        return by_name or tuple(by_position)
    if paths[0].is_dir() and not paths[1:]:
        return paths[0]
    named = [_named(model, path) for path in paths]
    is_plain = all(file == path for (_, file), path in zip(named, paths, strict=True))
    if (
        is_plain
        and len(paths) == len(model.outputs)
        and not all(name in model.tensors for name, _ in named)
    ):
        return tuple(paths)
    return recordings.by_tensor(model, named)


def _named(model: Model, path: Path) -> tuple[str | int, Path]:
    name, is_pair, file = str(path).partition("=")
    if is_pair and not path.exists():
        return int(name) if name.isdecimal() else name, Path(file)
    return recordings.name_of(model, path), path


def bench(options: Namespace) -> None:
    """Time the first result, one call, and many samples."""
    start, model = time.perf_counter(), _load(options)
    if options.inputs:
        few = next(_inputs(model, options).batches)
    else:
        few = samples.seeded(model.inputs, _FEWEST_TIMED_SAMPLES)
    if not _count(few):
        raise InputError("The inputs hold no samples to time.")
    one, state = samples.first_call(model, few), model.init_state()
    is_streaming = plan_of(model).is_streaming

    def call() -> Sequence[NDArray[Any]]:
        return as_tuple(model.step(state, *one)[0] if model.stateful else model(*one))

    def call_many() -> object:
        return as_tuple(model.scan(state, *many)[0] if is_streaming else model.predict(*many))

    def seconds_for(function: Any) -> float:
        once = min(timeit.repeat(function, number=1, repeat=2))
        return timeit.timeit(function, number=(count := int(options.seconds / once) + 1)) / count

    results = call()
    first, each = time.perf_counter() - start, seconds_for(call)
    sample_bytes = sum(x.nbytes for x in (*one, *results) if x is not None)
    affordable = min(options.seconds / each, _MOST_TIMED_BYTES / (1 + sample_bytes))
    count = int(affordable) + _FEWEST_TIMED_SAMPLES
    many = [x if x is None else np.resize(x, (count, *x.shape[1:])) for x in few]
    print(f"{options.model.name!r} on {model.backend}")
    print(f"load and first result: {first:.2f} s\none call: {each * 1e6:,.1f} us")
    if many:
        way = "scan" if is_streaming else "predict"
        print(f"{way}: {count / seconds_for(call_many):,.1f} samples/s")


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
