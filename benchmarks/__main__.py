"""Times tfl2jax beside LiteRT, and checks what it timed: python -m benchmarks MODEL...

Every model is measured in a fresh process, with the contenders taking turns in one run.
One whose timed calls miss the parity rule gets no figures, and makes the command fail.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.checking import ParityError
from benchmarks.measure import measure
from benchmarks.timing import in_fresh_process


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--json", type=Path, help="keep the measurements here, and skip those")
    parser.add_argument("--plot", help="also draw the ratios, in this file")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each timed run, roughly")
    parser.add_argument("--arithmetic", default="reference", help="as for tfl2jax.load")
    parser.add_argument("--quick", action="store_true", help="without reference kernels and CpuRef")
    return parser.parse_args()


def main(arguments):
    store = arguments.json
    measured = json.loads(store.read_text()) if store and store.exists() else {}
    wrong = []
    for path in arguments.models:
        if path.stem in measured:
            continue
        try:
            measured[path.stem] = in_fresh_process(
                measure, path, arguments.seconds, arguments.arithmetic, arguments.quick
            )
        except ParityError as error:
            wrong.append(path.stem)
            print(f"{path.stem} FAILS PARITY: {error}", file=sys.stderr)
        if store:
            store.write_text(json.dumps(measured, indent=1))
    report.print_tables(measured)
    if arguments.plot:
        report.plot(measured, arguments.plot)
    return f"FAILS PARITY: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main(parse_arguments()))
