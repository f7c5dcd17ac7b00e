"""How a command or a script ends: on an error with one message, and on a signal within seconds."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click

from secagg_fl.errors import Error, SetupError
from secagg_fl.text import printable

_GRACE_SECONDS = 8.0
_WAKE_SECONDS = 0.5
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Prints an `fl.Error` as "error: ..." and exits as the commands do: 2 for a SetupError, or else 1."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a site's own prints are part of its log
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        yield
    except Error as error:
        click.echo("\n".join(printable(line, 20_000) for line in f"error: {error}".split("\n")), err=True)
        sys.exit(2 if isinstance(error, SetupError) else 1)
    except MemoryError:
        click.echo("error: memory ran out. Use less data, a smaller model or more memory.", err=True)
        sys.exit(1)


def run_until_stopped(
    main: Callable[[], Coroutine[Any, Any, object]], message: str = "stopped", status: int = 0
) -> None:
    """Runs `main()`. On Ctrl-C or SIGTERM it cancels it, prints `message` and ends the process with `status`.

    Put slow imports inside `main`, so that a signal that comes during them is handled too.
    """
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(main())
        deadline = threading.Timer(_GRACE_SECONDS, _exit_now, (message, status))
        deadline.daemon = True
        once = threading.Lock()  # a second signal may interrupt the handler of the first

        def stop(*_: object) -> None:
            if once.acquire(blocking=False):
                deadline.start()
                loop.call_soon_threadsafe(task.cancel)

        def wake() -> None:  # a signal that lands on another thread is handled only when this one runs
            loop.call_later(_WAKE_SECONDS, wake)

        wake()
        before = {number: signal.signal(number, stop) for number in _SIGNALS}
        try:
            with suppress(asyncio.CancelledError):
                loop.run_until_complete(task)
            if task.cancelled():
                _exit_now(message, status)
        finally:
            deadline.cancel()
            for number, handler in before.items():
                signal.signal(number, handler)


def take_stdin() -> int:
    """Moves stdin to the descriptor that it returns, and leaves an empty one in its place.

    On Windows, numpy and scipy look at stdin as they load, and so does a child process. While a thread waits
    to read from that pipe, they would wait behind it for ever.
    """
    taken, empty = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(empty, 0)
    os.close(empty)
    return taken


def stop_when_stdin_closes() -> None:
    loop, stdin = asyncio.get_running_loop(), take_stdin()

    def watch() -> None:
        while os.read(stdin, 4096):
            pass
        loop.call_soon_threadsafe(signal.raise_signal, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _exit_now(message: str, status: int) -> NoReturn:
    def say() -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            print(message, file=sys.stderr, flush=True)

    speaker = threading.Thread(target=say, daemon=True)  # a pipe that nobody reads blocks for ever
    speaker.start()
    speaker.join(timeout=2)
    # A normal exit would tear the interpreter down around a trainer that is still inside torch.
    os._exit(status)
