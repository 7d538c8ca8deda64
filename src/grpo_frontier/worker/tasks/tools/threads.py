"""Running a user's code side by side, with a time limit.

Every thread is a daemon, unlike those of a `ThreadPoolExecutor`, so a call that never returns
cannot keep the process from ending.
"""

import asyncio
import ctypes
import inspect
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from grpo_frontier.errors import BadInput

Job = Callable[[], Any]

_BLOCKED_S = 60  # an event loop that does nothing for this long after a timeout is taken to hang


@dataclass(frozen=True)
class Result:
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False


_Queue = SimpleQueue[tuple[Job, Future[Result]] | None]  # None ends the thread


class EventLoop:
    """One for the run: a client that async code keeps is bound to its first loop."""

    def __init__(self) -> None:
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_run_until_stopped, args=(loop,), daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)

    def start(self, awaitable: Awaitable[Any]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(_awaited(awaitable), self._loop)

    def wait_until_free(self) -> None:
        """A call that blocks the loop cannot be cancelled, and keeps all others from starting."""
        if not wait([self.start(asyncio.sleep(0))], _BLOCKED_S).done:
            raise BadInput(
                f"An async tool has blocked the event loop for {_BLOCKED_S:g} s past its time "
                "limit. Await whatever it waits for, or make it a plain function."
            )


class RolloutThread:
    """A thread for one rollout. An SQLite connection, for one, works only where it was made."""

    def __init__(self, loop: EventLoop, lasts: bool = False) -> None:
        """Unless it `lasts`, its thread ends whenever it has no more to do."""
        self._loop, self.lasts = loop, lasts
        self._jobs: _Queue | None = None  # until there is a thread
        self.was_abandoned = False

    def start(self, job: Job) -> Future[Result]:
        """What the job returns is awaited if it can be. Cancelling the future cancels that."""
        if self._jobs is None:
            self._jobs = SimpleQueue()
            self._end = weakref.finalize(self, self._jobs.put, None)
            self._thread = threading.Thread(
                target=_serve, args=(self._jobs, self._loop), daemon=True
            )
            self._thread.start()
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        return future

    def run_here(self, job: Job) -> Result:
        """In the caller's thread, where a stop must pass through."""
        try:
            value = job()
            return self._loop.start(value).result() if inspect.isawaitable(value) else Result(value)
        except (Exception, SystemExit) as error:
            return Result(error=error)

    def abandon(self) -> None:
        """After a timeout. Python code is broken off, and C code only once it returns."""
        thread, error = ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        self.end_thread()
        self.was_abandoned = True
        self._loop.wait_until_free()

    def end_thread(self) -> None:
        """The thread is left to finish its job, and the next job gets a new thread."""
        if self._jobs is not None:
            self._end()
            self._jobs = None


def side_by_side(
    work: Sequence[tuple[RolloutThread, Sequence[Job]]], at_once: int, seconds: float | None = None
) -> list[list[Result]]:
    """Each thread's jobs, in their order. A job's time runs from its own start.

    If `at_once` is 0, they run in this thread, and without a time limit.
    """
    if not at_once:
        return [[thread.run_here(job) for job in jobs] for thread, jobs in work]
    results: list[list[Result]] = [[] for _ in work]
    waiting = deque(index for index, (_, jobs) in enumerate(work) if jobs)
    running: dict[Future[Result], tuple[int, float]] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            thread, jobs = work[index := waiting.popleft()]
            running[thread.start(jobs[len(results[index])])] = index, time.monotonic()
        oldest = min(start for _, start in running.values())
        wait(running, seconds and oldest + seconds - time.monotonic(), FIRST_COMPLETED)
        for future, (index, start) in list(running.items()):
            thread, jobs = work[index]
            if seconds and time.monotonic() - start >= seconds and future.cancel():
                thread.abandon()
            elif not future.done():
                continue
            del running[future]
            results[index].append(Result(timed_out=True) if future.cancelled() else future.result())
            if len(results[index]) < len(jobs):
                waiting.appendleft(index)
            elif not thread.lasts:
                thread.end_thread()
    return results


def _serve(jobs: _Queue, loop: EventLoop) -> None:
    while item := jobs.get():
        _run(*item, loop)


def _run(job: Job, future: Future[Result], loop: EventLoop) -> None:
    try:
        result = Result(job())
        if inspect.isawaitable(result.value):
            task = loop.start(result.value)
            future.add_done_callback(lambda _: task.cancel())
            result = task.result()
    except BaseException as error:  # a tool may call sys.exit
        result = Result(error=error)
    if future.set_running_or_notify_cancel():
        future.set_result(result)


async def _awaited(awaitable: Awaitable[Any]) -> Result:
    try:
        return Result(await awaitable)
    except BaseException as error:  # SystemExit would end the loop
        return Result(error=error)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
