"""Checks and times a machine that has JAX but no LiteRT and no network, such as one with a GPU.

python -m benchmarks.portable record ANSWERS MODEL...     where LiteRT is installed
python -m benchmarks.portable check ANSWERS MODEL...      on the other machine
"""

import argparse
import collections
import os
import re
import sys
import tempfile
from pathlib import Path

import joblib

from benchmarks.portable import answers, parity, recording, speed
from benchmarks.timing import in_fresh_process, row

_GENERATORS_A_JOB = 40
"""Each job starts a process for LiteRT."""


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.portable", description=__doc__)
    parser.add_argument("command", choices=["record", "check"])
    parser.add_argument("answers", type=Path, help="a folder, which holds pickles")
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--ops", default="", help="only the generators that match this pattern")
    parser.add_argument("--seeds", type=int, default=2, help="models to record for each generator")
    parser.add_argument("--backend", help="by default, JAX's default device")
    parser.add_argument("--untimed", action="store_true", help="only check")
    return parser.parse_intermixed_args()


def in_parallel(jobs):
    return joblib.Parallel(-1, return_as="generator")(joblib.delayed(f)(*xs) for f, *xs in jobs)


def record(arguments):
    arguments.answers.mkdir(exist_ok=True)
    recorded = in_parallel((recording.of_model, path) for path in arguments.models)
    for path, of_model in zip(arguments.models, recorded, strict=True):
        answers.save(of_model, arguments.answers, path.stem)
    keys = [k for k in recording.generators().GENERATORS if re.search(arguments.ops, "-".join(k))]
    count = max(len(keys) // _GENERATORS_A_JOB, 1)
    jobs = ((recording.of_generators, keys[n::count], arguments.seeds) for n in range(count))
    answers.save([a for part in in_parallel(jobs) for a in part], arguments.answers, answers.OPS)


def verdict(judge, answer, *arguments):
    try:
        return judge(answer, *arguments)
    except Exception as error:
        return f"raises {error!r:.300}"


def check(arguments):
    folder, backend = arguments.answers, arguments.backend
    of_models = {path: answers.load(folder, path.stem) for path in arguments.models}
    of_ops = [a for a in answers.load(folder, answers.OPS) if re.search(arguments.ops, a.name)]
    jobs = [
        *((parity.verdict_on_model, a, backend, p) for p, own in of_models.items() for a in own),
        *((parity.verdict_on_op, answer, backend) for answer in of_ops),
    ]
    counts, failures = collections.defaultdict(collections.Counter), 0
    verdicts = in_parallel((verdict, *job) for job in jobs)
    for (_, answer, *_), result in zip(jobs, verdicts, strict=True):
        is_right = result in (parity.AGREES, parity.NEAR_TIE)
        counts["One-op models" if answer.file else "Models", answer.arithmetic][is_right] += 1
        failures += not is_right
        if result != parity.AGREES:
            print(f"{answer.name}, {answer.arithmetic}: {result}", file=sys.stderr, flush=True)
    row("Checked", "Arithmetic", "Agree", is_heading=True)
    for titles, count in counts.items():
        row(*titles, f"{count[True]} of {count.total()}")
    if of_models and not arguments.untimed:
        failures += in_fresh_process(speed.print_table, of_models, backend)
    return f"{failures} checks FAIL" if failures else 0


if __name__ == "__main__":
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as cache:
        # The workers share the device, and what they compile serves the timed runs.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)
        sys.exit({"record": record, "check": check}[arguments.command](arguments))
