"""The threads that run and compile programs."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tfl2jax.errors import BackendError

R = TypeVar("R")

note_process = functools.cache(os.getpid)
"""The process that first used JAX's devices through a model."""


def refuse_fork() -> None:
    """A forked child inherits XLA's locks and queues but none of its threads, so it would hang."""
    if note_process() != os.getpid():
        raise BackendError(
            "This process was forked from one that had loaded a model, and JAX cannot run in it. "
            "Start workers with multiprocessing.get_context('spawn'), or use model.predict, which "
            "keeps every core busy."
        )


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
