"""Writes the few functions that are no kernels: they work on structures, and between threads."""

import ctypes
from typing import Any

from tfl2jax.codegen.assembly import NULL, Function, Value, literal


def named(name: str) -> Value:
    """A global variable, or a function."""
    return Value("ptr", 0, f"@{name}")


class Code(Function):
    """A field is one of a `ctypes.Structure`."""

    def address(self, base: Value, field: Any) -> Value:
        return self.at(base, field.offset)

    def get(self, base: Value, field: Any, scalar: str = "i64") -> Value:
        return self.do(f"load {scalar}, {self.address(base, field)}", scalar)

    def set(self, base: Value, field: Any, x: Value | int) -> None:
        self.store(x if isinstance(x, Value) else literal(x), self.address(base, field))

    def add(self, counter: Value, step: int) -> Value:
        """Atomically. It returns the value before."""
        return self.do(f"atomicrmw add {counter}, i64 {step} seq_cst", "i64")

    def count(self, base: Value, field: Any, step: int) -> Value:
        return self.add(self.address(base, field), step)

    def watch(self, counter: Value) -> Value:
        """Reads what another thread may be changing."""
        return self.do(f"load atomic i64, {counter} acquire, align 8", "i64")

    def publish(self, x: Value, counter: Value) -> None:
        self.do(f"store atomic {x}, {counter} release, align 8")

    def is_null(self, pointer: Value) -> Value:
        return self.binary("icmp eq", pointer, NULL)

    def is_set(self, pointer: Value) -> Value:
        return self.binary("icmp ne", pointer, NULL)

    def own(self, name: str, *arguments: Value, returns: str = "void") -> Value:
        """Calls a function of the same module, or one by its address."""
        return self.do(f"call {returns} {name}({', '.join(map(str, arguments))})", returns)

    def on_stack(self, structure: Any) -> Value:
        """Filled with zeros."""
        size = ctypes.sizeof(structure)
        memory = self.do(f"alloca [{size} x i8], align 8", "ptr")
        self.do(f"store [{size} x i8] zeroinitializer, {memory}")
        return memory
