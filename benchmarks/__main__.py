"""Times tfl2jax beside LiteRT, and checks what it timed: python -m benchmarks MODEL...

Every model is measured in a fresh process, with the contenders taking turns in one run.
One whose timed calls miss the parity rule gets no figures, and makes the command fail.
"""

import json
import sys
from pathlib import Path

from absl import app, flags

from benchmarks import report
from benchmarks.checking import ParityError
from benchmarks.measure import measure
from benchmarks.timing import in_fresh_process

_JSON = flags.DEFINE_string("json", None, "Keep the measurements here, and skip those that are.")
_PLOT = flags.DEFINE_string("plot", None, "Also draw the ratios, in this file.")
_SECONDS = flags.DEFINE_float("seconds", 0.25, "About how long each timed run should take.")
_ARITHMETIC = flags.DEFINE_string("arithmetic", "reference", "As for tfl2jax.load.")


def main(argv):
    store = _JSON.value and Path(_JSON.value)
    measured = json.loads(store.read_text()) if store and store.exists() else {}
    wrong = []
    for path in map(Path, argv[1:]):
        if path.stem in measured:
            continue
        try:
            measured[path.stem] = in_fresh_process(measure, path, _SECONDS.value, _ARITHMETIC.value)
        except ParityError as error:
            wrong.append(path.stem)
            print(f"{path.stem} FAILS PARITY: {error}", file=sys.stderr)
        if store:
            store.write_text(json.dumps(measured, indent=1))
    report.print_tables(measured)
    if _PLOT.value:
        report.plot(measured, _PLOT.value)
    return f"FAILS PARITY: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    app.run(main)
