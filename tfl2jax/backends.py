"""Where a model runs, and with which strategies."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import joblib

from tfl2jax.kernels import PORTABLE, TUNED_CPU, Kernels

_core_count: Callable[[], int] = functools.cache(joblib.cpu_count)


@dataclass(frozen=True)
class Backend:
    id: str
    platform: str
    ordinal: int
    """Among this process's devices of the platform. Unlike a device, it can be pickled."""

    @property
    def device(self) -> Any:
        return jax.local_devices(backend=self.platform)[self.ordinal]

    @property
    def kernels(self) -> Kernels:
        return TUNED_CPU if self.platform == "cpu" else PORTABLE

    @property
    def workers(self) -> int:
        """How many threads feed it. Two let a GPU's transfers overlap with its work."""
        return _core_count() if self.platform == "cpu" else 2

    def compiler_options(self, *, shares_cores: bool) -> dict[str, Any]:
        """With `shares_cores`, each core runs a copy of the program, which should stay on it."""
        if self.platform != "cpu":
            return {}
        options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
        if shares_cores:
            options["xla_cpu_multi_thread_eigen"] = False
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        return options


def default_backend() -> Backend:
    with jax.ensure_compile_time_eval():
        device = jax.device_put(0).device
    ordinal = jax.local_devices(backend=device.platform).index(device)
    return Backend(f"{device.platform.capitalize()}Acc", device.platform, ordinal)
