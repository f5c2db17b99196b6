"""Delegate options, under the keys that Arm NN gives them."""

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from tfl2jax.errors import FormatError, OptionError, suggestion
from tfl2jax.formats.settings import read_settings

SEVERITIES = ("trace", "debug", "info", "warning", "error", "fatal")


def _flag(value: Any) -> bool:
    spellings = {"1": True, "true": True, "0": False, "false": False}
    if (text := str(value).lower()) not in spellings:
        raise ValueError("true, false, 1 or 0")
    return spellings[text]


def _whole(most: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if (
            not (match := re.fullmatch(r"\+?([0-9]{1,10})[uU]?", str(value)))
            or int(match[1]) > most
        ):
            raise ValueError(f"a whole number from 0 to {most}")
        return int(match[1])

    return read


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("text or a path")
    return str(value)


def _severity(value: Any) -> str:
    if str(value).lower() not in SEVERITIES:
        raise ValueError(f"one of {', '.join(SEVERITIES)}")
    return str(value).lower()


def backend_list(value: Any) -> tuple[Any, ...]:
    """Names or devices, from a comma string, a sequence, or just one."""
    entries = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    found: list[Any] = []
    for entry in entries:
        found += (
            re.findall(r"[^,;\s'\"\[\]]+", re.sub(r"\s*:\s*", ":", entry))
            if isinstance(entry, str)
            else [entry]
        )
    return tuple(dict.fromkeys(found))


class Key(NamedTuple):
    read: Callable[[Any], Any]
    default: Any
    backends: tuple[str, ...] = ()
    """Those that it is specific to."""
    inert: str = ""
    """If it has no counterpart in JAX, what to say about that."""


_GPU, _NOTHING = ("GpuAcc",), "JAX has no counterpart."
_PROFILER = "Use jax.profiler, where each op shows by name."

KEYS = {
    "backends": Key(backend_list, ()),
    "enable-fast-math": Key(_flag, False, ("CpuAcc", "GpuAcc")),
    "number-of-threads": Key(_whole(64), 0, ("CpuAcc",)),
    "reduce-fp32-to-fp16": Key(_flag, False),
    "infer-output-shape": Key(_flag, True),
    "allow-expanded-dims": Key(_flag, False),
    "disable-tflite-runtime-fallback": Key(_flag, False),
    "logging-severity": Key(_severity, None),
    "debug-data": Key(_flag, False),
    "serialize-to-dot": Key(_text, ""),
    "save-cached-network": Key(_flag, False, _GPU),
    "cached-network-filepath": Key(_text, "", _GPU),
    "memory-import": Key(_flag, False, inert=_NOTHING),
    "dynamic-backends-path": Key(_text, "", inert="No code is ever loaded from it."),
    "gpu-tuning-level": Key(_whole(3), 0, _GPU, "XLA tunes its GPU kernels by itself."),
    "gpu-tuning-file": Key(_text, "", _GPU, _NOTHING),
    "gpu-mlgo-tuning-file": Key(_text, "", _GPU, _NOTHING),
    "gpu-enable-profiling": Key(_flag, False, inert=_PROFILER),
    "gpu-kernel-profiling-enabled": Key(_flag, False, _GPU, _PROFILER),
    "enable-internal-profiling": Key(_flag, False, inert=_PROFILER),
    "internal-profiling-detail": Key(_whole(2), 1, inert=_PROFILER),
    "enable-external-profiling": Key(_flag, False, inert=_PROFILER),
    "timeline-profiling": Key(_flag, False, inert=_PROFILER),
    "outgoing-capture-file": Key(_text, "", inert=_PROFILER),
    "incoming-capture-file": Key(_text, "", inert=_PROFILER),
    "file-only-external-profiling": Key(_flag, False, inert=_PROFILER),
    "counter-capture-period": Key(_whole(2**32 - 1), 10000, inert=_PROFILER),
    "profiling-file-format": Key(_text, "binary", inert=_PROFILER),
}


class Options:
    """Immutable, typed options. `options[key]` is the value given, or else the key's default."""

    def __init__(self, values: Mapping[str, Any] | None = None):
        self._values: dict[str, Any] = {}
        self._by_backend: dict[str, dict[str, Any]] = {}
        for key, value in (values or {}).items():
            if isinstance(value, Mapping) and _spelling(key) not in KEYS:
                own = (_typed(k, v) if _spelling(k) in KEYS else (k, v) for k, v in value.items())
                self._by_backend[_spelling(key)] = dict(own)
            else:
                self._values.update([_typed(key, value)])
        for key in self._values:
            if KEYS[key].inert:
                warnings.warn(f"The option {key!r} does nothing. {KEYS[key].inert}", stacklevel=3)

    @classmethod
    def parse(cls, source: "Self | str | Mapping[str, Any] | bytes | bytearray | None") -> Self:
        """From a `key=value,...` string, a mapping, or a TFLiteSettings flatbuffer."""
        if isinstance(source, cls):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            try:
                values, more = read_settings(bytes(source))
            except FormatError as error:
                raise OptionError(f"These bytes are not TFLiteSettings: {error}") from None
            return cls({**values, **dict(_items(more))})
        if isinstance(source, str):
            return cls(dict(_items(source)))
        if source is not None and not isinstance(source, Mapping):
            raise OptionError(
                f"Options are a string, a mapping or bytes, not {type(source).__name__}."
            )
        return cls(source)

    def __getitem__(self, key: str) -> Any:
        return self._values.get(name := _known(key), KEYS[name].default)

    def __contains__(self, key: str) -> bool:
        return _spelling(key) in self._values

    @property
    def backends(self) -> tuple[Any, ...]:
        return tuple(self["backends"])

    def for_backend(self, backend: str) -> dict[str, Any]:
        """The keys that are specific to a backend, if it is listed or has a mapping of its own."""
        if _spelling(backend) in map(_spelling, self.backends):
            return self.in_force_on(backend)
        return dict(self._by_backend.get(_spelling(backend), {}))

    def in_force_on(self, backend: str) -> dict[str, Any]:
        """The same for a backend that has been chosen, by whichever list."""
        name = _spelling(backend)
        specific = {
            k: v for k, v in self._values.items() if name in map(_spelling, KEYS[k].backends)
        }
        return specific | self._by_backend.get(name, {})

    def without(self, key: str) -> Self:
        rest = copy.copy(self)
        rest._values = {name: value for name, value in self._values.items() if name != key}
        return rest

    def as_dict(self) -> dict[str, Any]:
        """What was given, in the form that `Options` takes."""
        return self._values | self._by_backend

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return f"Options({self.as_dict()})"


def _spelling(name: object) -> str:
    return str(name).strip().lower().replace("_", "-")


def _known(key: object) -> str:
    if (name := _spelling(key)) not in KEYS:
        raise OptionError(f"There is no option {key!r}. {suggestion(name, KEYS)}")
    return name


def _typed(key: object, value: Any) -> tuple[str, Any]:
    name = _known(key)
    try:
        return name, KEYS[name].read(value.strip() if isinstance(value, str) else value)
    except (TypeError, ValueError) as wanted:
        raise OptionError(f"The option {name!r} takes {wanted}, not {value!r}.") from None


def _items(text: str) -> Iterator[tuple[str, str]]:
    """A list of backends has commas too, so a bare word after one belongs to it."""
    key = value = ""
    for item in filter(None, map(str.strip, re.split(r"[,;\r\n]", text.lstrip("\ufeff")))):
        if "=" in item:
            key, value = (part.strip().strip("'\"") for part in item.split("=", 1))
        elif _spelling(key) == "backends" and _spelling(item) not in KEYS:
            value += f",{item}"
        else:
            raise OptionError(f"The option {item!r} has no value. Write {_known(item)}=VALUE.")
        yield _known(key), value
