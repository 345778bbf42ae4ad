"""Threads that run a list of instructions, each split into tasks.

An instruction is a row of int64: kernel address, address of a count, tasks per count, then a base and a step for each
argument. Task t calls the kernel with base + t * step. Each thread owns a run of tasks, so that it streams through
memory, and takes from the others when that is empty. The leader waits for tasks, never for threads: one that the
system has put aside delays nothing unless it holds a task.
"""

import threading
import weakref
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from looplm.ops.cpu.emit import I64, Emitter
from looplm.ops.cpu.kernel import Longs, compiled, helper
from looplm.ops.cpu.scalar import address_of, ahead, pointer
from looplm.ops.cpu.target import IS_X86

MAX_ARGUMENTS = 12
HEADER = 3
INSTRUCTION_WORDS = HEADER + 2 * MAX_ARGUMENTS

# Words of the shared control block, spaced so that no two share a cache line. A queue is end << 32 | next.
_SPACING = 16
_CURRENT = 0
_FINISHED = _SPACING
_QUEUES = 2 * _SPACING
_IDLE_SPINS = 100_000  # a few milliseconds: bridges the Python between two passes


@intrinsic
def _load_acquire(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _context, b, _, args: b.load_atomic(args[0], "acquire", 8)


@intrinsic
def _store_release(_: Any, word: Any, value: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        b.store_atomic(args[1], args[0], "release", 8)

    return types.void(word, types.int64), emit


@intrinsic
def _fetch_add(_: Any, word: Any, value: Any) -> Any:
    return types.int64(word, types.int64), lambda _context, b, _, args: b.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _pause(_: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, _args: Any) -> None:
        if IS_X86:
            Emitter(b).call("llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def _call(_: Any, instruction: Any, task: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        words = [b.load(b.gep(args[0], [I64(index)])) for index in range(INSTRUCTION_WORDS)]
        values = [b.add(words[at], b.mul(args[1], words[at + 1])) for at in range(HEADER, INSTRUCTION_WORDS, 2)]
        # C callers clean up, so a kernel may declare fewer arguments than it is passed.
        b.call(b.inttoptr(words[0], ir.FunctionType(ir.VoidType(), [I64] * MAX_ARGUMENTS).as_pointer()), values)

    return types.void(instruction, types.int64), emit


@helper
def _drain(control: Longs, thread: int, threads: int) -> int:
    """Run tasks from this thread's queue and then from the others', and count them."""
    finished = 0
    for turn in range(threads):
        queue = ahead(control, _QUEUES + _SPACING * ((thread + turn) % threads))
        while True:
            state = _load_acquire(queue)
            if state & 0xFFFFFFFF < state >> 32:
                state = _fetch_add(queue, 1)
            if state & 0xFFFFFFFF >= state >> 32:
                break
            # Holding a task keeps the leader on this instruction, so it is safe to read only now.
            _call(pointer(control[_CURRENT], np.int64), state & 0xFFFFFFFF)
            finished += 1
    if finished:
        _fetch_add(ahead(control, _FINISHED), finished)
    return finished


def _lead(control: Longs, threads: int, instructions: Longs, count: int) -> None:
    for index in range(count):
        instruction = ahead(instructions, index * INSTRUCTION_WORDS)
        tasks = pointer(instruction[1], np.int64)[0] * instruction[2]
        if tasks == 1:
            _call(instruction, 0)
            continue
        control[_CURRENT] = address_of(instruction)
        control[_FINISHED] = 0
        for thread in range(threads):
            first = tasks * thread // threads
            end = tasks * (thread + 1) // threads
            _store_release(ahead(control, _QUEUES + _SPACING * thread), end << 32 | first)
        _drain(control, 0, threads)
        while _load_acquire(ahead(control, _FINISHED)) < tasks:
            _pause()


def _work(control: Longs, thread: int, threads: int) -> None:
    idle = 0
    while idle < _IDLE_SPINS:
        idle = 0 if _drain(control, thread, threads) else idle + threads
        _pause()


class Pool:
    """The calling thread and `threads - 1` workers, which sleep when there has been no work for a moment."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        control = np.zeros(_QUEUES + _SPACING * threads, np.int64)
        self._lead = compiled(_lead).ctypes  # ctypes calls release the GIL
        work = compiled(_work).ctypes
        # The threads hold these and not the pool, so that dropping the pool ends them.
        shared = control.ctypes.data_as(self._lead.argtypes[0])
        wakeups = [threading.Event() for _ in range(1, threads)]
        self._control = shared
        self._wakeups = wakeups
        closed = threading.Event()

        def serve(thread: int, wakeup: threading.Event) -> None:
            while not closed.is_set():
                work(shared, thread, threads)
                wakeup.wait()
                wakeup.clear()

        def close() -> None:
            closed.set()
            for wakeup in wakeups:
                wakeup.set()
            for worker in set(workers) - {threading.current_thread()}:
                worker.join()

        workers = [threading.Thread(target=serve, args=pair, daemon=True) for pair in enumerate(wakeups, 1)]
        for worker in workers:
            worker.start()
        weakref.finalize(self, close)

    def run(self, instructions: Any, count: int) -> None:
        """Run `count` instructions, given as a ctypes pointer, in order."""
        for wakeup in self._wakeups:
            if not wakeup.is_set():
                wakeup.set()
        self._lead(self._control, self.threads, instructions, count)
