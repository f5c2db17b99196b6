"""Lets several threads share the steps of one call.

The calling thread leads. For each large step it deals a few parts to every seat, and all threads
work through their own parts and then through the others'. So nothing waits for a helper to arrive.
"""

import ctypes
import math
from ctypes import c_char, c_int64, c_void_p

from tfl2jax.codegen.assembly import Value, host_architecture, literal
from tfl2jax.codegen.loops import WHOLE
from tfl2jax.codegen.native import Code, named
from tfl2jax.codegen.targets import X86

_SEAT_CYCLES = 2**9
"""What each further seat adds to the time that a step takes to deal."""
_WORTH_A_PART = 2**14
_MOST_PARTS = 8
"""For each seat. They even out cores of unequal speed."""
_SPINS = 2**10
"""After so many, a waiting thread offers its core to any other that wants it."""
SEAT_BYTES = 128
"""Counters this far apart share no line of cache."""
_PAUSE = "pause" if host_architecture() == X86 else "yield"

LONG_CALLS = named("long_calls")
"""How many are running in this process. Each that is not a helper's own takes a core from it."""


class Team(ctypes.Structure):
    """It is followed by the seats, each with the number of its parts that nobody has claimed."""

    _fields_ = (
        ("size", c_int64),
        ("joined", c_int64),
        ("is_dismissed", c_int64),
        ("_apart", c_char * SEAT_BYTES),
        ("kernel", c_void_p),
        ("pointers", c_void_p),
        ("parts", c_int64),
        ("parts_a_seat", c_int64),
        ("unfinished", c_int64),
        ("_also_apart", c_char * SEAT_BYTES),
    )


def split(cycles: float, team: int) -> tuple[int, int]:
    """How many seats a step should be dealt to, and how many parts to each."""
    seats = min(max(math.isqrt(int(cycles // _SEAT_CYCLES)), 1), team)
    return seats, min(max(int(cycles // (seats * _WORTH_A_PART)), 1), _MOST_PARTS)


def _seat(code: Code, team: Value, number: Value | int) -> Value:
    return code.at(code.at(team, ctypes.sizeof(Team)), number, f"[{SEAT_BYTES} x i8]")


def _wait() -> Code:
    """Once, given a counter of the times before."""
    code = Code("ptr")
    (counter,) = code.parameters
    spins = code.load(counter, "i64")
    code.store(code.binary("add", spins, 1), counter)
    code.inline(_PAUSE)
    with code.provided(code.binary("icmp sgt", spins, _SPINS)):
        code.call("sched_yield", [], "i32")
    return code


def _empty_seat() -> Code:
    """The step is only known to stay the same while this thread holds one of its parts."""
    code = Code("ptr", "i64")
    team, number = code.parameters
    seat = _seat(code, team, number)
    with code.forever():
        with code.provided(code.binary("icmp sle", code.watch(seat), 0)):
            code.leave()
        left = code.add(seat, -1)
        with code.provided(code.binary("icmp sle", left, 0)):
            code.leave()
        following = code.binary("add", number, 1)
        last = code.binary("mul", following, code.get(team, Team.parts_a_seat))
        start = code.binary("mul", code.binary("sub", last, left), WHOLE)
        parts = code.get(team, Team.parts)
        ends = (code.binary("udiv", x, parts) for x in (start, code.binary("add", start, WHOLE)))
        kernel, pointers = (code.get(team, field, "ptr") for field in (Team.kernel, Team.pointers))
        code.own(kernel.name, pointers, *ends)
        code.count(team, Team.unfinished, -1)
    return code


def _take_parts() -> Code:
    code = Code("ptr", "i64")
    team, own = code.parameters
    size = code.get(team, Team.size)
    with code.loop(size) as distance:
        code.own("@empty_seat", team, code.binary("urem", code.binary("add", own, distance), size))
    return code


def _deal() -> Code:
    """Returns when the whole step is done."""
    code = Code("ptr", "ptr", "ptr", "i64", "i64")
    team, kernel, pointers, seats, parts_a_seat = code.parameters
    parts, spins = code.binary("mul", seats, parts_a_seat), code.on_stack(c_int64)
    code.set(team, Team.kernel, kernel)
    code.set(team, Team.pointers, pointers)
    code.set(team, Team.parts, parts)
    code.set(team, Team.parts_a_seat, parts_a_seat)
    code.set(team, Team.unfinished, parts)
    with code.loop(seats) as number:
        code.publish(parts_a_seat, _seat(code, team, number))
    code.own("@take_parts", team, literal(0))
    with code.forever():
        unfinished = code.watch(code.address(team, Team.unfinished))
        with code.provided(code.binary("icmp eq", unfinished, 0)):
            code.leave()
        code.own("@wait", spins)
    return code


def _assist() -> Code:
    code = Code("ptr")
    (team,) = code.parameters
    number, spins = code.binary("add", code.count(team, Team.joined, 1), 1), code.on_stack(c_int64)
    with code.forever():
        with code.provided(code.binary("icmp sgt", code.watch(_seat(code, team, number)), 0)):
            code.own("@take_parts", team, number)
            code.store(literal(0), spins)
        busy = code.binary("add", number, code.watch(LONG_CALLS))
        is_in_the_way = code.binary("icmp sgt", busy, code.get(team, Team.size))
        is_over = code.binary("icmp ne", code.watch(code.address(team, Team.is_dismissed)), 0)
        with code.provided(code.binary("or", is_in_the_way, is_over)):
            code.leave()
        code.own("@wait", spins)
    return code


def functions() -> dict[str, Code]:
    writers = _wait, _empty_seat, _take_parts, _deal, _assist
    return {write.__name__.removeprefix("_"): write() for write in writers}
