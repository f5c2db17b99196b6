"""The handler through which XLA calls every generated program, in LLVM's language.

It hands tiles of samples to the threads of XLA's pool, and keeps arenas between calls, since fresh
memory would fault in again each time.
"""

import ctypes
from typing import Any

from tfl2jax.codegen import ffi_types as ffi
from tfl2jax.codegen.assembly import NULL, Function, Value, literal
from tfl2jax.codegen.operands import ALIGNMENT

_KEPT_ARENAS = 256
_LARGEST_KEPT_ARENA = 2**27
_NO_MEMORY = b"tfl2jax could not allocate the scratch memory of a generated program.\0"
_RESOURCE_EXHAUSTED = 8


class Loaded(ctypes.Structure):
    """A program, as the state that XLA keeps for one call in an executable."""

    _fields_ = ffi.fields("entry: ptr, arena_bytes, samples, tile, threads, is_released")


class _Job(ctypes.Structure):
    """One execution, followed by its buffers. A helper may only start once the others are done."""

    _fields_ = ffi.fields("program: ptr, tiles, claimed, done, holders, has_failed, buffers: ptr")


class _Code(Function):
    def address(self, base: Value, field: Any) -> Value:
        return self.at(base, field.offset)

    def get(self, base: Value, field: Any, scalar: str = "i64") -> Value:
        return self.do(f"load {scalar}, {self.address(base, field)}", scalar)

    def set(self, base: Value, field: Any, x: Value | int) -> None:
        self.store(x if isinstance(x, Value) else literal(x), self.address(base, field))

    def count(self, base: Value, field: Any, step: int) -> Value:
        """Adds atomically, and returns the value before."""
        return self.do(f"atomicrmw add {self.address(base, field)}, i64 {step} seq_cst", "i64")

    def is_null(self, pointer: Value) -> Value:
        return self.binary("icmp eq", pointer, NULL)

    def is_set(self, pointer: Value) -> Value:
        return self.binary("icmp ne", pointer, NULL)

    def own(self, name: str, *arguments: Value, returns: str = "void") -> Value:
        return self.do(f"call {returns} {name}({', '.join(map(str, arguments))})", returns)

    def arguments(self, structure: Any, **values: Value) -> Value:
        """On the stack, for a function of XLA's."""
        size = ctypes.sizeof(structure)
        memory = self.do(f"alloca [{size} x i8], align 8", "ptr")
        self.do(f"store [{size} x i8] zeroinitializer, {memory}")
        self.set(memory, structure.struct_size, size)
        for name, x in values.items():
            self.set(memory, getattr(structure, name), x)
        return memory

    def ask(self, frame: Value, function: Any, arguments: Value) -> Value:
        """Returns XLA's error, or null."""
        callee = self.get(self.get(frame, ffi.CallFrame.api, "ptr"), function, "ptr")
        return self.own(callee.name, arguments, returns="ptr")

    def drop(self, frame: Value, error: Value) -> None:
        self.ask(frame, ffi.Api.Error_Destroy, self.arguments(ffi.Error_Destroy_Args, error=error))


def _take_arena() -> _Code:
    """At least so many bytes, or null. An arena starts with its own size."""
    code = _Code("i64")
    (size,) = code.parameters
    with code.loop(_KEPT_ARENAS) as slot:
        place = code.at(Value("ptr", 0, "@arenas"), slot, "ptr")
        with code.provided(
            code.is_set(code.do(f"load atomic ptr, {place} monotonic, align 8", "ptr"))
        ):
            kept = code.do(f"atomicrmw xchg {place}, ptr null seq_cst", "ptr")
            with code.provided(code.is_set(kept)):
                with code.provided(code.binary("icmp uge", code.load(kept, "i64"), size)):
                    code.leave(kept)
                code.call("free", [kept])
    fresh = code.call(
        "aligned_alloc", [literal(ALIGNMENT), code.binary("add", size, ALIGNMENT)], "ptr"
    )
    with code.provided(code.is_set(fresh)):
        code.store(size, fresh)
    code.leave(fresh)
    return code


def _return_arena() -> _Code:
    code = _Code("ptr")
    (arena,) = code.parameters
    with (
        code.provided(code.binary("icmp ule", code.load(arena, "i64"), _LARGEST_KEPT_ARENA)),
        code.loop(_KEPT_ARENAS) as slot,
    ):
        place = code.at(Value("ptr", 0, "@arenas"), slot, "ptr")
        swap = code.do(f"cmpxchg {place}, ptr null, {arena} seq_cst seq_cst", "{ptr, i1}")
        with code.provided(code.do(f"extractvalue {swap}, 1", "i1")):
            code.leave()
    code.call("free", [arena])
    return code


def _work() -> _Code:
    """Runs tiles until none is left. The program is only known to be alive while it holds one."""
    code = _Code("ptr")
    (job,) = code.parameters
    tiles, claimed = code.get(job, _Job.tiles), [code.count(job, _Job.claimed, 1)]
    with code.provided(code.binary("icmp sge", claimed[0], tiles)):
        code.leave()
    program = code.get(job, _Job.program, "ptr")
    entry, tile = code.get(program, Loaded.entry, "ptr"), code.get(program, Loaded.tile)
    last = code.binary("sub", code.get(program, Loaded.samples), tile)
    arena = code.own("@take_arena", code.get(program, Loaded.arena_bytes), returns="ptr")
    with code.loop(tiles, claimed) as tiles_done:
        first = code.intrinsic("smin", code.binary("mul", claimed[0], tile), last)
        with code.provided(code.is_null(arena)):
            code.count(job, _Job.has_failed, 1)
        with code.provided(code.is_set(arena)):
            assert isinstance(tiles_done, Value)
            buffers = code.address(job, _Job.buffers)
            code.own(entry.name, buffers, code.at(arena, ALIGNMENT), first, tiles_done)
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
    with code.provided(code.binary("icmp eq", code.count(job, _Job.holders, -1), 1)):
        code.call("free", [job])
    return code


def _help() -> _Code:
    code = _Code("ptr")
    code.own("@work", *code.parameters)
    code.own("@let_go", *code.parameters)
    return code


def _call_helpers() -> _Code:
    """So many at most. Without a pool, the calling thread works alone."""
    code = _Code("ptr", "ptr", "i64")
    frame, job, most = code.parameters
    context, size = code.get(frame, ffi.CallFrame.ctx, "ptr"), code.do("alloca i64", "ptr")
    question = code.arguments(ffi.ThreadPool_NumThreads_Args, ctx=context, num_threads=size)
    task = code.arguments(
        ffi.ThreadPool_Schedule_Args, ctx=context, task=Value("ptr", 0, "@help"), data=job
    )
    error = code.ask(frame, ffi.Api.ThreadPool_NumThreads, question)
    with code.provided(code.is_set(error)):
        code.drop(frame, error)
        code.leave()
    helpers = code.intrinsic("smin", code.binary("sub", code.load(size, "i64"), 1), most)
    with code.provided(code.binary("icmp sgt", helpers, 0)), code.loop(helpers):
        code.count(job, _Job.holders, 1)
        error = code.ask(frame, ffi.Api.ThreadPool_Schedule, task)
        with code.provided(code.is_set(error)):
            code.drop(frame, error)
            code.own("@let_go", job)
            code.leave()
    return code


def _new_job(code: _Code, frame: Value) -> Value:
    """With the call's buffers, or null."""
    lists = [code.address(frame, side) for side in (ffi.CallFrame.args, ffi.CallFrame.rets)]
    counts = [code.get(side, ffi.Args.size) for side in lists]
    size = code.binary(
        "add", code.binary("mul", code.binary("add", *counts), 8), ctypes.sizeof(_Job)
    )
    job = code.call("calloc", [literal(1), size], "ptr")
    with code.provided(code.is_null(job)):
        code.leave(_out_of_memory(code, frame))
    start = code.address(job, _Job.buffers)
    for side, count in zip(lists, counts, strict=True):
        with code.loop(count) as index:
            buffer = code.load(code.at(code.get(side, ffi.Args.args, "ptr"), index, "ptr"), "ptr")
            code.store(code.get(buffer, ffi.Buffer.data, "ptr"), code.at(start, index, "ptr"))
        start = code.at(start, count, "ptr")
    return job


def _out_of_memory(code: _Code, frame: Value) -> Value:
    message, kind = Value("ptr", 0, "@no_memory"), literal(_RESOURCE_EXHAUSTED, "i32")
    return code.ask(
        frame,
        ffi.Api.Error_Create,
        code.arguments(ffi.Error_Create_Args, message=message, errc=kind),
    )


def _execute() -> _Code:
    code = _Code("ptr")
    (frame,) = code.parameters
    state = code.arguments(ffi.State_Get_Args, type_id=Value("ptr", 0, "@type_id"))
    with code.provided(code.is_set(code.get(frame, ffi.CallFrame.extension_start, "ptr"))):
        describe = code.load(Value("ptr", 0, "@describe"), "ptr")
        code.leave(code.own(describe.name, frame, returns="ptr"))
    code.set(state, ffi.State_Get_Args.ctx, code.get(frame, ffi.CallFrame.ctx, "ptr"))
    error = code.ask(frame, ffi.Api.State_Get, state)
    with code.provided(code.is_set(error)):
        code.leave(error)
    program, job = code.get(state, ffi.State_Get_Args.state, "ptr"), _new_job(code, frame)
    samples, tile = code.get(program, Loaded.samples), code.get(program, Loaded.tile)
    tiles = code.binary("add", code.binary("sdiv", code.binary("sub", samples, 1), tile), 1)
    code.set(job, _Job.program, program)
    code.set(job, _Job.tiles, tiles)
    code.set(job, _Job.holders, 1)
    helpers = code.binary(
        "sub", code.intrinsic("smin", tiles, code.get(program, Loaded.threads)), 1
    )
    with code.provided(code.binary("icmp sgt", helpers, 0)):
        code.own("@call_helpers", frame, job, helpers)
    code.own("@work", job)
    with code.forever():
        with code.provided(code.binary("icmp eq", code.count(job, _Job.done, 0), tiles)):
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
    functions = {
        "take_arena": (_take_arena(), "ptr"),
        "return_arena": (_return_arena(), "void"),
        "work": (_work(), "void"),
        "let_go": (_let_go(), "void"),
        "help": (_help(), "void"),
        "call_helpers": (_call_helpers(), "void"),
        "execute": (_execute(), "ptr"),
        "release": (_release(), "void"),
    }
    message = "".join(f"\\{byte:02x}" for byte in _NO_MEMORY)
    return "\n".join(
        [
            f"@arenas = internal global [{_KEPT_ARENAS} x ptr] zeroinitializer, align 8",
            f'@no_memory = internal constant [{len(_NO_MEMORY)} x i8] c"{message}"',
            "@describe = global ptr null",
            "@type_id = global i64 0",
            *sorted(set[str]().union(*(code.declarations for code, _ in functions.values()))),
            *(
                code.definition(name, returns, "nounwind noinline optnone")
                for name, (code, returns) in functions.items()
            ),
        ]
    )
