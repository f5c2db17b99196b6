"""The handler through which XLA calls every generated program, in LLVM's language.

It hands tiles of samples to the threads of XLA's pool, or makes a team of them for one tile. It
keeps arenas between calls, since fresh memory would fault in again each time.
"""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

from tfl2jax.codegen import ffi_types as ffi
from tfl2jax.codegen import teams
from tfl2jax.codegen.assembly import NULL, Value, literal
from tfl2jax.codegen.interpreter import Interpreter
from tfl2jax.codegen.native import Code, named
from tfl2jax.codegen.operands import ALIGNMENT
from tfl2jax.codegen.teams import LONG_CALLS, Team

_KEPT_ARENAS = 256
_LARGEST_KEPT_ARENA = 2**27
_NO_MEMORY = b"tfl2jax could not allocate the scratch memory of a generated program.\0"


class Loaded(ctypes.Structure):
    """A program, as the state that XLA keeps for one call in an executable."""

    _fields_ = (
        ("table", c_void_p),
        ("kernels", c_void_p),
        ("arena_bytes", c_int64),
        ("samples", c_int64),
        ("tile", c_int64),
        ("threads", c_int64),
        ("team", c_int64),
        ("is_long", c_int64),
        ("is_released", c_int64),
    )


class _Job(ctypes.Structure):
    """One execution, followed by its buffers and its team. A helper may start after its end."""

    _fields_ = (
        ("program", c_void_p),
        ("team", c_void_p),
        ("tiles", c_int64),
        ("claimed", c_int64),
        ("done", c_int64),
        ("holders", c_int64),
        ("has_failed", c_int64),
        ("buffers", c_void_p * 0),
    )


class _Code(Code):
    def arguments(self, structure: Any, **values: Value) -> Value:
        """For a function of XLA's."""
        memory = self.on_stack(structure)
        self.set(memory, structure.struct_size, ctypes.sizeof(structure))
        for name, x in values.items():
            self.set(memory, getattr(structure, name), x)
        return memory

    def ask(self, frame: Value, function: Any, arguments: Value) -> Value:
        """Returns XLA's error, or null."""
        api = self.get(frame, ffi.CallFrame.api, "ptr")
        callee = self.get(api, function, "ptr")
        return self.own(callee.name, arguments, returns="ptr")

    def drop(self, frame: Value, error: Value) -> None:
        arguments = self.arguments(ffi.Error_Destroy_Args, error=error)
        self.ask(frame, ffi.Api.Error_Destroy, arguments)


def _take_arena() -> _Code:
    """At least so many bytes, or null. An arena starts with its own size."""
    code = _Code("i64")
    (size,) = code.parameters
    with code.loop(_KEPT_ARENAS) as slot:
        place = code.at(named("arenas"), slot, "ptr")
        glimpse = code.do(f"load atomic ptr, {place} monotonic, align 8", "ptr")
        with code.provided(code.is_set(glimpse)):
            kept = code.do(f"atomicrmw xchg {place}, ptr null seq_cst", "ptr")
            with code.provided(code.is_set(kept)):
                is_large_enough = code.binary("icmp uge", code.load(kept, "i64"), size)
                with code.provided(is_large_enough):
                    code.leave(kept)
                code.call("free", [kept])
    with_header = code.binary("add", size, ALIGNMENT)
    fresh = code.call("aligned_alloc", [literal(ALIGNMENT), with_header], "ptr")
    with code.provided(code.is_set(fresh)):
        code.store(size, fresh)
    code.leave(fresh)
    return code


def _return_arena() -> _Code:
    code = _Code("ptr")
    (arena,) = code.parameters
    is_worth_keeping = code.binary("icmp ule", code.load(arena, "i64"), _LARGEST_KEPT_ARENA)
    with code.provided(is_worth_keeping), code.loop(_KEPT_ARENAS) as slot:
        place = code.at(named("arenas"), slot, "ptr")
        swap = code.do(f"cmpxchg {place}, ptr null, {arena} seq_cst seq_cst", "{ptr, i1}")
        with code.provided(code.do(f"extractvalue {swap}, 1", "i1")):
            code.leave()
    code.call("free", [arena])
    return code


def _work() -> _Code:
    """Runs tiles until none is left. The program is only known to be alive while it holds one."""
    code = _Code("ptr")
    (job,) = code.parameters
    tiles = code.get(job, _Job.tiles)
    claimed = [code.count(job, _Job.claimed, 1)]
    with code.provided(code.binary("icmp sge", claimed[0], tiles)):
        code.leave()
    program = code.get(job, _Job.program, "ptr")
    steps = [code.get(program, field, "ptr") for field in (Loaded.table, Loaded.kernels)]
    tile = code.get(program, Loaded.tile)
    last = code.binary("sub", code.get(program, Loaded.samples), tile)
    arena = code.own("@take_arena", code.get(program, Loaded.arena_bytes), returns="ptr")
    with code.loop(tiles, claimed) as tiles_done:
        first = code.intrinsic("smin", code.binary("mul", claimed[0], tile), last)
        with code.provided(code.is_null(arena)):
            code.count(job, _Job.has_failed, 1)
        with code.provided(code.is_set(arena)):
            assert isinstance(tiles_done, Value)
            memory = code.address(job, _Job.buffers), code.at(arena, ALIGNMENT)
            code.own("@run", *steps, *memory, first, tiles_done, code.get(job, _Job.team, "ptr"))
        claimed[0] = code.count(job, _Job.claimed, 1)
        code.count(job, _Job.done, 1)
        with code.provided(code.binary("icmp sge", claimed[0], tiles)):
            with code.provided(code.is_set(arena)):
                code.own("@return_arena", arena)
            code.leave()
    return code


def _let_go() -> _Code:
    code = _Code("ptr")
    (job,) = code.parameters
    holders = code.count(job, _Job.holders, -1)
    with code.provided(code.binary("icmp eq", holders, 1)):
        code.call("free", [job])
    return code


def _help() -> _Code:
    code = _Code("ptr")
    (job,) = code.parameters
    team = code.get(job, _Job.team, "ptr")
    with code.provided(code.is_set(team)):
        code.own("@assist", team)
    with code.provided(code.is_null(team)):
        code.own("@work", job)
    code.own("@let_go", job)
    return code


def _call_helpers() -> _Code:
    """So many at most. Without a pool, the calling thread works alone."""
    code = _Code("ptr", "ptr", "i64")
    frame, job, most = code.parameters
    context = code.get(frame, ffi.CallFrame.ctx, "ptr")
    size = code.do("alloca i64", "ptr")
    question = code.arguments(ffi.ThreadPool_NumThreads_Args, ctx=context, num_threads=size)
    task = code.arguments(ffi.ThreadPool_Schedule_Args, ctx=context, task=named("help"), data=job)
    error = code.ask(frame, ffi.Api.ThreadPool_NumThreads, question)
    with code.provided(code.is_set(error)):
        code.drop(frame, error)
        code.leave()
    others = code.binary("sub", code.load(size, "i64"), 1)
    helpers = code.intrinsic("smin", others, most)
    with code.provided(code.binary("icmp sgt", helpers, 0)), code.loop(helpers):
        code.count(job, _Job.holders, 1)
        error = code.ask(frame, ffi.Api.ThreadPool_Schedule, task)
        with code.provided(code.is_set(error)):
            code.drop(frame, error)
            code.own("@let_go", job)
            code.leave()
    return code


def _buffers(code: _Code, listed: Value, size: Any, entries: Any) -> tuple[Value, Value]:
    """How many a list of XLA's has, and the pointers to them."""
    return code.get(listed, size), code.get(listed, entries, "ptr")


def _new_job(code: _Code, frame: Value, program: Value) -> Value:
    """With the addresses of the operands, and then those of the results."""
    lists = [
        _buffers(code, code.address(frame, ffi.CallFrame.args), ffi.Args.size, ffi.Args.args),
        _buffers(code, code.address(frame, ffi.CallFrame.rets), ffi.Rets.size, ffi.Rets.rets),
    ]
    total = code.binary("add", *(count for count, _ in lists))
    address_bytes = code.binary("mul", total, ctypes.sizeof(c_void_p))
    seats = code.get(program, Loaded.team)
    tail = code.binary("add", address_bytes, code.binary("mul", seats, teams.SEAT_BYTES))
    size = code.binary("add", tail, ctypes.sizeof(_Job) + ctypes.sizeof(Team))
    job = code.call("calloc", [literal(1), size], "ptr")
    with code.provided(code.is_null(job)):
        code.leave(_out_of_memory(code, frame))
    start = code.address(job, _Job.buffers)
    for count, buffers in lists:
        with code.loop(count) as index:
            buffer = code.load(code.at(buffers, index, "ptr"), "ptr")
            data = code.get(buffer, ffi.Buffer.data, "ptr")
            code.store(data, code.at(start, index, "ptr"))
        start = code.at(start, count, "ptr")
    with code.provided(code.binary("icmp sgt", seats, 1)):
        code.set(job, _Job.team, start)
        code.set(start, Team.size, seats)
    return job


def _out_of_memory(code: _Code, frame: Value) -> Value:
    kind = literal(ffi.ERROR_CODE_RESOURCE_EXHAUSTED, "i32")
    arguments = code.arguments(ffi.Error_Create_Args, message=named("no_memory"), errc=kind)
    return code.ask(frame, ffi.Api.Error_Create, arguments)


def _loaded_program(code: _Code, frame: Value) -> Value:
    context = code.get(frame, ffi.CallFrame.ctx, "ptr")
    question = code.arguments(ffi.State_Get_Args, ctx=context, type_id=named("type_id"))
    error = code.ask(frame, ffi.Api.State_Get, question)
    with code.provided(code.is_set(error)):
        code.leave(error)
    return code.get(question, ffi.State_Get_Args.state, "ptr")


def _count_tiles(code: _Code, program: Value) -> Value:
    tile = code.get(program, Loaded.tile)
    rounded_up = code.binary("add", code.get(program, Loaded.samples), code.binary("sub", tile, 1))
    return code.binary("udiv", rounded_up, tile)


def _lead() -> _Code:
    """Works on a job, with as many helpers as it has use for."""
    code = _Code("ptr", "ptr", "ptr")
    frame, job, program = code.parameters
    with code.provided(code.binary("icmp eq", code.get(program, Loaded.is_long), 0)):
        code.own("@work", job)
        code.leave()
    others = code.add(LONG_CALLS, 1)
    by_tiles = code.intrinsic("smin", code.get(job, _Job.tiles), code.get(program, Loaded.threads))
    as_team = code.binary("sub", code.get(program, Loaded.team), others)
    threads = code.intrinsic("smax", by_tiles, as_team)
    with code.provided(code.binary("icmp sgt", threads, 1)):
        code.own("@call_helpers", frame, job, code.binary("sub", threads, 1))
    code.own("@work", job)
    team = code.get(job, _Job.team, "ptr")
    with code.provided(code.is_set(team)):
        code.publish(literal(1), code.address(team, Team.is_dismissed))
    code.add(LONG_CALLS, -1)
    return code


def _execute() -> _Code:
    code = _Code("ptr")
    (frame,) = code.parameters
    is_question = code.is_set(code.get(frame, ffi.CallFrame.extension_start, "ptr"))
    with code.provided(is_question):
        describe = code.load(named("describe"), "ptr")
        code.leave(code.own(describe.name, frame, returns="ptr"))
    program = _loaded_program(code, frame)
    job = _new_job(code, frame, program)
    tiles = _count_tiles(code, program)
    code.set(job, _Job.program, program)
    code.set(job, _Job.tiles, tiles)
    code.set(job, _Job.holders, 1)
    code.own("@lead", frame, job, program)
    with code.forever():
        done = code.count(job, _Job.done, 0)
        with code.provided(code.binary("icmp eq", done, tiles)):
            has_failed = code.binary("icmp ne", code.get(job, _Job.has_failed), 0)
            code.own("@let_go", job)
            with code.provided(has_failed):
                code.leave(_out_of_memory(code, frame))
            code.leave(NULL)
        code.call("sched_yield", [], "i32")
    return code


def _release() -> _Code:
    """XLA may call it while Python exits, so it only leaves a mark."""
    code = _Code("ptr")
    code.count(code.parameters[0], Loaded.is_released, 1)
    return code


def text() -> str:
    """Its loader fills in `describe`, a handler that answers XLA's questions, and `type_id`."""
    functions: dict[str, tuple[Code, str]] = {
        **{name: (code, "void") for name, code in teams.functions().items()},
        "run": (Interpreter(), "void"),
        "take_arena": (_take_arena(), "ptr"),
        "return_arena": (_return_arena(), "void"),
        "work": (_work(), "void"),
        "let_go": (_let_go(), "void"),
        "help": (_help(), "void"),
        "call_helpers": (_call_helpers(), "void"),
        "lead": (_lead(), "void"),
        "execute": (_execute(), "ptr"),
        "release": (_release(), "void"),
    }
    message = "".join(f"\\{byte:02x}" for byte in _NO_MEMORY)
    declarations = {line for code, _ in functions.values() for line in code.declarations}
    return "\n".join(
        [
            f"@arenas = internal global [{_KEPT_ARENAS} x ptr] zeroinitializer, align 8",
            f'@no_memory = internal constant [{len(_NO_MEMORY)} x i8] c"{message}"',
            f"{LONG_CALLS.name} = internal global i64 0, align 128",
            "@describe = global ptr null",
            "@type_id = global i64 0",
            *sorted(declarations),
            *(
                code.definition(name, returns, "nounwind" + " noinline optnone" * (name != "run"))
                for name, (code, returns) in functions.items()
            ),
        ]
    )
