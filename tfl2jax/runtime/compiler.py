"""The one place that compiles, and its cache."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import cachetools
import jax
import numpy as np

from tfl2jax import threads
from tfl2jax.arrays import Array
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.memo import MOST_SHAPES
from tfl2jax.runtime import buffers, fingerprints


class Compiler:
    """Compiles each distinct program once, whatever weights it will be given."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executables = cachetools.LRUCache[Any, Any](MOST_SHAPES)
        self._constants = weakref.WeakValueDictionary[Any, jax.Array]()

    @classmethod
    def of(cls, blueprint: Blueprint) -> "Compiler":
        """All the models that come from one `load` share it, and it goes with the last of them."""
        return blueprint.memo.get("compiler", None, cls)

    def place(self, constant: Array, device: Any) -> Array:
        """Equal constants share their memory, across shapes, signatures and edits."""
        host = np.asarray(constant, order="C")
        digest = hashlib.sha256(host.reshape(-1).view(np.uint8)).digest()
        key = device, host.dtype, host.shape, digest
        if (placed := self._constants.get(key)) is None:
            placed = self._constants[key] = buffers.put(host, device)
        return placed

    def compile(
        self, function: Callable[..., Any], arguments: Any, device: Any, options: Mapping[str, Any]
    ) -> Any:
        with jax.default_device(device):
            # Not `keep_unused`, with which JAX's caches never let go of a program.
            traced = jax.jit(function).trace(*arguments)
            trees = jax.tree.structure((arguments, traced.out_info))
            key = fingerprints.of_value(traced.jaxpr), trees, device, tuple(options.items())
            with self._lock:
                if (executable := self._executables.get(key)) is None:
                    # Interrupted on the main thread, XLA would go on compiling while Python exits.
                    job = threads.submit("compile", None, _compiled, traced.lower(), options)
                    executable = self._executables[key] = job.result()
        return executable


def _compiled(lowered: jax.stages.Lowered, options: Mapping[str, Any]) -> jax.stages.Compiled:
    """The options only make it faster, so one that XLA no longer knows is left out."""
    try:
        return lowered.compile(dict(options))
    except jax.errors.JaxRuntimeError as error:
        accepted = {name: value for name, value in options.items() if name not in str(error)}
        if accepted == options:
            raise
    return _compiled(lowered, accepted)
