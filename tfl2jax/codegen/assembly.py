"""Writes LLVM's assembly language, and turns it into machine code."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

_SCALARS = {"b1": "i1", "f2": "half", "f4": "float", "f8": "double"}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}


class Value(NamedTuple):
    scalar: str
    lanes: int
    """0 for what is not a vector."""
    name: str

    @property
    def type(self) -> str:
        return vector_type(self.scalar, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(scalar: str, lanes: int) -> str:
    return f"<{lanes} x {scalar}>" if lanes else scalar


def scalar_type(dtype: np.dtype[Any]) -> str:
    return _SCALARS.get(dtype.str[1:], f"i{8 * dtype.itemsize}")


def overload(scalar: str, lanes: int) -> str:
    """How a type is spelt in the name of an intrinsic."""
    return f"v{lanes}" * bool(lanes) + _SUFFIXES.get(scalar, scalar)


def literal(number: Any, scalar: str = "i64", lanes: int = 0) -> Value:
    is_float = scalar in _SUFFIXES
    text = f"0x{struct.pack('>d', number).hex()}" if is_float else str(int(number))
    return Value(scalar, lanes, f"splat ({scalar} {text})" if lanes else text)


@functools.lru_cache(4096)
def literals(numbers: tuple[int | None, ...], scalar: str = "i32") -> Value:
    entries = ", ".join(f"{scalar} {'poison' if n is None else int(n)}" for n in numbers)
    return Value(scalar, len(numbers), f"<{entries}>")


NULL = Value("ptr", 0, "null")


class Function:
    """The body of one. An instruction without effects is written once in each stretch of it."""

    def __init__(self, *parameters: str):
        self.parameters = [Value(kind, 0, f"%p{n}") for n, kind in enumerate(parameters)]
        self.declarations: set[str] = set()
        self._lines, self._block, self._count = ["entry:"], "entry", 0
        self._known: dict[str, Value] = {}

    def definition(self, name: str, returns: str = "void", attributes: str = "") -> str:
        head = f"define {returns} @{name}({', '.join(map(str, self.parameters))}) {attributes}"
        end = "ret void" if returns == "void" else "ret ptr null"
        return "\n".join([f"{head} {{", *self._lines, end, "}"])

    def parameter(self, kind: str) -> Value:
        self.parameters.append(Value(kind, 0, f"%p{len(self.parameters)}"))
        return self.parameters[-1]

    def do(self, text: str, scalar: str = "void", lanes: int = 0) -> Value:
        """An instruction that has an effect."""
        self._count += 1
        self._lines.append(text if scalar == "void" else f"%v{self._count} = {text}")
        return Value(scalar, lanes, f"%v{self._count}")

    def pure(self, text: str, scalar: str, lanes: int = 0) -> Value:
        if (value := self._known.get(text)) is None:
            value = self._known[text] = self.do(text, scalar, lanes)
        return value

    def forget(self) -> None:
        """What is needed after this is computed again, and so need not stay in a register."""
        self._known.clear()

    def barrier(self) -> None:
        """Without it, LLVM moves later loads up here, and runs out of registers."""
        self.inline("")
        self.forget()

    def inline(self, instruction: str, *registers: Value) -> None:
        """A machine instruction that may touch any memory. `$0` stands for the first register."""
        constraints = "r," * len(registers) + "~{memory}"
        arguments = ", ".join(map(str, registers))
        self.do(f'call void asm sideeffect "{instruction}", "{constraints}"({arguments})')

    def binary(self, instruction: str, a: Value, b: Value | int) -> Value:
        other = b if isinstance(b, Value) else literal(b, a.scalar, a.lanes)
        scalar = "i1" if "cmp" in instruction else a.scalar
        return self.pure(f"{instruction} {a}, {other.name}", scalar, a.lanes)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.pure(f"select {condition}, {a}, {b}", a.scalar, a.lanes)

    def cast(self, instruction: str, x: Value, scalar: str, lanes: int | None = None) -> Value:
        lanes = x.lanes if lanes is None else lanes
        if (scalar, lanes) == x[:2]:
            return x
        return self.pure(f"{instruction} {x} to {vector_type(scalar, lanes)}", scalar, lanes)

    def shuffle(self, a: Value, b: Value | None, picks: Iterable[int | None]) -> Value:
        mask = literals(tuple(picks))
        other = b or f"{a.type} poison"
        return self.pure(f"shufflevector {a}, {other}, {mask}", a.scalar, mask.lanes)

    def splat(self, x: Value, lanes: int) -> Value:
        kind = vector_type(x.scalar, lanes)
        first = self.pure(f"insertelement {kind} poison, {x}, i32 0", x.scalar, lanes)
        return self.pure(
            f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer",
            x.scalar,
            lanes,
        )

    def call(
        self, name: str, arguments: Sequence[Value], scalar: str = "void", lanes: int = 0
    ) -> Value:
        """Of a function that is defined elsewhere. An intrinsic with a result counts as pure."""
        returns, types = vector_type(scalar, lanes), ", ".join(x.type for x in arguments)
        self.declarations.add(f"declare {returns} @{name}({types})")
        emit = self.pure if name.startswith("llvm.") and scalar != "void" else self.do
        return emit(f"call {returns} @{name}({', '.join(map(str, arguments))})", scalar, lanes)

    def intrinsic(self, name: str, first: Value, *others: Value) -> Value:
        """One that is overloaded on the type of its first operand, which its result has too."""
        return self.call(f"llvm.{name}.{overload(*first[:2])}", [first, *others], *first[:2])

    def at(self, base: Value, offset: Value | int, scalar: str = "i8") -> Value:
        if isinstance(offset, int) and not offset:
            return base
        index = offset if isinstance(offset, Value) else literal(offset)
        return self.pure(f"getelementptr {scalar}, {base}, {index}", "ptr", index.lanes)

    def load(self, address: Value, scalar: str, lanes: int = 0) -> Value:
        return self.pure(f"load {vector_type(scalar, lanes)}, {address}, align 1", scalar, lanes)

    def store(self, x: Value, address: Value) -> None:
        self.do(f"store {x}, {address}, align 1")

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label
        self.forget()

    @contextlib.contextmanager
    def loop(
        self, count: Value | int, carried: list[Value] | None = None, first: Value | None = None
    ) -> Iterator[Value | int]:
        """Yields the index, and runs at least once. The body replaces the entries of `carried`."""
        if count == 1:
            yield 0
            return
        carried = [] if carried is None else carried
        before, body, after, starts = (
            self._block,
            self._label(),
            self._label(),
            [first or literal(0), *carried],
        )
        self.do(f"br label %{body}")
        self._enter(body)
        top, phis = (
            len(self._lines),
            [x._replace(name=f"%{body}.{n}") for n, x in enumerate(starts)],
        )
        carried[:] = phis[1:]
        yield phis[0]
        following = self.binary("add nuw nsw", phis[0], 1)
        self._lines[top:top] = [
            f"{phi.name} = phi {phi.type} [{start.name}, %{before}], [{last.name}, %{self._block}]"
            for phi, start, last in zip(phis, starts, [following, *carried], strict=True)
        ]
        self.do(f"br {self.binary('icmp eq', following, count)}, label %{after}, label %{body}")
        self._enter(after)

    @contextlib.contextmanager
    def forever(self) -> Iterator[None]:
        """Until `leave` ends the function."""
        body = self._label()
        self.do(f"br label %{body}")
        self._enter(body)
        yield
        self.do(f"br label %{body}")
        self._enter(self._label())

    @contextlib.contextmanager
    def provided(self, condition: Value | None) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self.do(f"br {condition or 'i1 true'}, label %{inside}, label %{after}")
        self._enter(inside)
        yield
        self.do(f"br label %{after}")
        self._enter(after)

    def leave(self, result: Value | None = None) -> None:
        self.do(f"ret {result or 'void'}")
        self._enter(self._label())


host_name = llvm.get_host_cpu_name


def host_architecture() -> str:
    return str(llvm.get_process_triple()).partition("-")[0]


def _machine(features: Iterable[str] = (), architecture: str | None = None) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    enabled = ",".join(f"+{name}" for name in sorted(features))
    triple = f"{architecture}-unknown-linux-gnu" if architecture else llvm.get_default_triple()
    return llvm.Target.from_triple(triple).create_target_machine("", enabled, opt=2, jit=True)


@functools.cache
def _machine_of(thread: int, features: frozenset[str], architecture: str | None) -> Any:
    """Making one takes as long as compiling a small kernel."""
    return _machine(features, architecture)


def object_code(text: str, features: Iterable[str] = (), architecture: str | None = None) -> bytes:
    """The text is already in the form that it should run in, so no optimizer sees it.

    llvmlite's `emit_object` holds one lock for all threads. LLVM needs none while each thread has
    a context and a machine of its own, so this calls the function beneath.
    """
    machine = _machine_of(threading.get_ident(), frozenset(features), architecture)
    library = llvm.ffi.lib
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
        llvm.ffi.OutputString() as error,
    ):
        if not (code := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    start, size = library.LLVMPY_GetBufferStart(code), library.LLVMPY_GetBufferSize(code)
    copy = ctypes.string_at(start, size)
    library.LLVMPY_DisposeMemoryBuffer(code)
    return copy


def linked(*objects: bytes) -> Any:
    """An engine that holds the code, and frees it when it is collected."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    for code in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
