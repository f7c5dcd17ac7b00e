"""The one thread of a process that seeds, trains and traces.

Torch's generator is global and tracing patches nn.Module, so such work must take turns; a cancelled
trainer keeps its turn until it returns. The thread is a daemon, which a ThreadPoolExecutor's cannot
be, so that a trainer that never returns cannot keep the process from stopping.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
_started = threading.Lock()


def run(work: Callable[[], T]) -> "asyncio.Future[T]":
    if _started.acquire(blocking=False):
        threading.Thread(target=_serve, name="secagg-fl torch", daemon=True).start()
    result: Future[T] = Future()
    _queue.put((work, result))
    return asyncio.wrap_future(result)


def _serve() -> None:
    while True:
        _do(*_queue.get())  # in a call of its own, so that nothing stays referenced while idle


def _do(work: Callable[[], Any], result: Future[Any]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            value = work()
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:  # sys.exit() in a trainer must not end the thread or the worker
            failure = RuntimeError(f"the code tried to exit with {error!r}")
            failure.__cause__ = error
            result.set_exception(failure)
        else:
            result.set_result(value)
