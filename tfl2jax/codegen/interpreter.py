"""The function that calls the kernels of any program in turn, as its table says.

A table is a run of int64:

    table    the most pointers of a call, the length of the phases that run once, phases, 0
    phase    turns, the number of calls, calls
    call     the kernel's number, seats, parts for each seat, the number of pointers, pointers
    pointer  the place of a buffer or `ARENA`, an offset, the distance between samples
"""

from ctypes import c_void_p

from tfl2jax.codegen.assembly import Value, literal
from tfl2jax.codegen.drivers import ARENA
from tfl2jax.codegen.loops import WHOLE, Index
from tfl2jax.codegen.native import Code


class Interpreter(Code):
    """`run(table, kernels, buffers, arena, first_sample, tiles_done_in_this_arena, team)`"""

    def __init__(self) -> None:
        super().__init__("ptr", "ptr", "ptr", "ptr", "i64", "i64", "ptr")
        table, *_, tiles_done, _ = self.parameters
        self._cursor = self.on_stack(c_void_p)
        self.store(table, self._cursor)
        most, once = self._read(2)
        self._pointers = self.do(f"alloca ptr, {most}", "ptr")
        self._skip(self.select(self.binary("icmp eq", tiles_done, 0), literal(0), once))
        with self.forever():
            self._phase()

    def _skip(self, words: Index) -> Value:
        start = self.do(f"load ptr, {self._cursor}", "ptr")
        self.store(self.at(start, words, "i64"), self._cursor)
        return start

    def _read(self, words: int) -> list[Value]:
        start = self._skip(words)
        return [self.load(self.at(start, n, "i64"), "i64") for n in range(words)]

    def _phase(self) -> None:
        (turns,) = self._read(1)
        with self.provided(self.binary("icmp eq", turns, 0)):
            self.leave()
        (calls,), start = self._read(1), self._skip(0)
        with self.loop(turns) as turn:
            assert isinstance(turn, Value)
            self.store(start, self._cursor)
            with self.loop(calls):
                self._call(turn)

    def _call(self, turn: Value) -> None:
        _, kernels, *_, team = self.parameters
        number, seats, parts_a_seat, count = self._read(4)
        with self.loop(count) as index:
            self.store(self._pointer(turn), self.at(self._pointers, index, "ptr"))
        kernel = self.load(self.at(kernels, number, "ptr"), "ptr")
        with self.provided(self.binary("icmp eq", seats, 1)):
            self.own(kernel.name, self._pointers, literal(0), literal(WHOLE))
        with self.provided(self.binary("icmp ne", seats, 1)):
            self.own("@deal", team, kernel, self._pointers, seats, parts_a_seat)

    def _pointer(self, turn: Value) -> Value:
        _, _, buffers, arena, first, *_ = self.parameters
        place, offset, stride = self._read(3)
        is_scratch = self.binary("icmp eq", place, ARENA)
        listed = self.at(buffers, self.select(is_scratch, literal(0), place), "ptr")
        base = self.select(is_scratch, arena, self.load(listed, "ptr"))
        sample = self.select(is_scratch, turn, self.binary("add", first, turn))
        return self.at(self.at(base, offset), self.binary("mul", sample, stride))
