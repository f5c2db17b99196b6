"""The threads that run and compile programs."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import joblib

R = TypeVar("R")

core_count: Callable[[], int] = functools.cache(joblib.cpu_count)
"""Unlike the standard library's, it honours a container's quota."""


@functools.cache
def _pool(purpose: str, size: int | None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix=f"tfl2jax-{purpose}")


def submit(purpose: str, size: int | None, job: Callable[..., R], *arguments: Any) -> Future[R]:
    """Python waits for such a job before it exits, even after an interrupt."""
    try:
        return _pool(purpose, size).submit(job, *arguments)
    except RuntimeError:  # Pools close when the main thread ends, while other threads go on.
        done = Future[R]()
        done.set_result(job(*arguments))
        return done
