"""Checks parity, then times tfl2jax beside LiteRT: python -m benchmarks MODEL...

Every model is measured in a fresh process, with the contenders taking turns in one run.
"""

import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from absl import app, flags

from benchmarks.measure import measure

_JSON = flags.DEFINE_string("json", None, "Also write the measurements to this file.")
_SECONDS = flags.DEFINE_float("seconds", 0.25, "About how long each timed run should take.")

COLUMNS = {
    "µs a sample": lambda m: m["predict"] * 1e6,
    "vs stock": lambda m: m["stock"] / m["predict"],
    "vs tuned": lambda m: m["tuned"] / m["predict"],
    "vs reference": lambda m: m["reference"] / m["predict"],
    "one call, µs": lambda m: m["call"] * 1e6,
    "one call vs stock": lambda m: m["stock"] / m["call"],
    "first result, s": lambda m: m["first_result"],
    "peak MB": lambda m: m["peak_bytes"] / 1e6,
}


def row(*cells):
    def text(cell):
        return cell if isinstance(cell, str) else f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"

    print("|", " | ".join(map(text, cells)), "|", flush=True)


def main(argv):
    row("Model", "parity", *COLUMNS)
    row(*["---"] * (2 + len(COLUMNS)))
    measured = {}
    for path in map(Path, argv[1:]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            m = measured[path.stem] = process.submit(measure, path, _SECONDS.value).result()
        row(path.stem, "ok" if m["parity"] else "FAILS", *(value(m) for value in COLUMNS.values()))
    means = (statistics.geometric_mean(map(value, measured.values())) for value in COLUMNS.values())
    row("geometric mean", "", *means)
    if _JSON.value:
        Path(_JSON.value).write_text(json.dumps(measured, indent=1))
    return not all(m["parity"] for m in measured.values())


if __name__ == "__main__":
    app.run(main)
