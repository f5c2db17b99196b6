"""Times contenders in turns, so that the machine's moods reach them all alike."""

import math
import resource
import time

ROUNDS = 5


def race(contenders):
    """Each one's best seconds a sample, from `{name: (function, how many samples it runs)}`."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(ROUNDS):
        for name, (run, count) in contenders.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], (time.perf_counter() - start) / count)
    return best


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
