"""Walks a table of kernel calls on several threads.

One thread leads: it offers a row's parts as tickets, takes them like any other, and moves on once
all are done. Nobody waits for a thread that holds no ticket, so a busy machine only slows it down.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from megarun.ops.cpu.jit import Array, Pointer, address, advance, helper, kernel

# Places in `shared`. Those that different threads write have cache lines of their own.
_OFFERED, _FIRST, _ROW, _IS_BUSY, _TAKEN, _DONE = 0, 1, 2, 3, 16, 32
_SPINS_BEFORE_YIELDING = 2000
_YIELDS_BEFORE_RESTING = 5000  # some milliseconds, which spans the Python between two steps
_WORD, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()


@intrinsic
def _load(typing_context: Any, word: Any) -> Any:
    return types.int64(word), lambda _, builder, __, args: builder.load_atomic(
        args[0], "acquire", 8
    )


@intrinsic
def _add(typing_context: Any, word: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", *args, "acq_rel")

    return types.int64(word, types.int64), generate


@intrinsic
def _replace(typing_context: Any, word: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(word, types.int64, types.int64), generate


@intrinsic
def _yield_core(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.int32(), generate


@intrinsic
def _call(typing_context: Any, row: Any, part: Any) -> Any:
    """`row` is the address of three words: a kernel's entry, its arguments, and its parts."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.inttoptr(args[0], _WORD.as_pointer())
        entry, numbers, num_parts = (builder.load(builder.gep(words, [_WORD(i)])) for i in range(3))
        kind = ir.FunctionType(ir.IntType(32), [_BYTES, _BYTES, _WORD, _WORD, _WORD])
        room = builder.bitcast(cgutils.alloca_once(builder, _WORD, size=2), _BYTES)
        function = builder.inttoptr(entry, kind.as_pointer())
        return builder.call(function, [room, room, numbers, args[1], num_parts])

    return types.int32(types.int64, types.int64), generate


@helper
def _take_ticket(shared: Pointer) -> bool:
    """Whether one was on offer."""
    ticket = _load(advance(shared, _TAKEN))
    if ticket >= _load(advance(shared, _OFFERED)):
        return False
    if _replace(advance(shared, _TAKEN), ticket, ticket + 1):
        # The leader cannot move to another row until this ticket is done.
        _call(shared[_ROW], ticket - shared[_FIRST])
        _add(advance(shared, _DONE), 1)
    return True


@kernel
def work(state: Array, table: Array, start: int, thread: int, _: int) -> None:
    """Thread 0 returns when `table`, at address `start`, is done; others when long idle."""
    shared, idle = address(state), 0
    while thread > 0 and idle < _SPINS_BEFORE_YIELDING + _YIELDS_BEFORE_RESTING:
        idle = 0 if _take_ticket(shared) else idle + 1
        if idle > _SPINS_BEFORE_YIELDING:
            _yield_core()
            idle -= _load(advance(shared, _IS_BUSY))  # nobody would wake it within a table
    if thread > 0:
        return
    _add(advance(shared, _IS_BUSY), 1)
    for index in range(len(table)):
        row, num_parts = start + 24 * index, table[index, 2]
        if num_parts == 1:
            _call(row, 0)
            continue
        shared[_ROW], shared[_FIRST] = row, shared[_OFFERED]
        end = _add(advance(shared, _OFFERED), num_parts) + num_parts
        while _load(advance(shared, _DONE)) < end:
            idle = 0 if _take_ticket(shared) else idle + 1
            if idle > _SPINS_BEFORE_YIELDING:
                _yield_core()
    _add(advance(shared, _IS_BUSY), -1)
