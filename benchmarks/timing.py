"""Times contenders in turns, so that the machine's moods reach them all alike."""

import math
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROUNDS = 5


def race(contenders, keep=None):
    """Each one's best seconds a sample, from `{name: (function, how many samples it runs)}`.

    `keep(name, result)` gets what each timed run returned, after the clock has stopped.
    """
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(ROUNDS):
        for name, (run, count) in contenders.items():
            start = time.perf_counter()
            result = run()
            best[name] = min(best[name], (time.perf_counter() - start) / count)
            if keep:
                keep(name, result)
            del result
    return best


def peak_bytes():
    """Linux's figure, since `getrusage` starts a child process at its parent's peak."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def row(*cells, is_heading=False):
    """Prints a line of a Markdown table."""

    def text(cell):
        if cell is None or isinstance(cell, str):
            return cell or "-"
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.1f}" if cell >= 10 else f"{cell:.2f}"

    print("|", " | ".join(map(text, cells)), "|", flush=True)
    if is_heading:
        print("|---" * len(cells) + "|")
