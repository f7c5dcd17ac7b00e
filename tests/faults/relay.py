"""A loopback TCP relay that fails in the ways a real line does."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

OUTWARD, BACK = "from the dialler", "to the dialler"
_CHUNK = 16_384


@dataclass(eq=False)
class _Line:
    ends: list
    last_used: float
    is_silent: bool = False


class Relay:
    def __init__(self, target=None):
        self.target = target  # "host:port", looked up for each connection
        self.delay = 0.0  # seconds for each chunk
        self.is_down = False
        self.forgets_after = None  # idle seconds after which a line goes silent
        self.dials = []  # when each connection came
        self._lines, self._tasks, self._trap = set(), set(), None

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.is_down = True
        self.cut()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self):
        """Both ends of every open line learn at once that it is gone."""
        for line in self._lines:
            line.is_silent = True
            for end in line.ends:
                end.transport.abort()

    def silence(self):
        """Open lines swallow everything from now on, a close too. New ones work."""
        for line in self._lines:
            line.is_silent = True

    def after(self, count, direction, fault):
        """Calls `fault` once `count` more bytes have gone in that direction."""
        self._trap = [count, direction, fault]

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._carry(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _carry(self, reader, writer):
        line = _Line([writer], asyncio.get_running_loop().time())
        self.dials.append(line.last_used)
        self._lines.add(line)
        try:
            if self.target and not self.is_down:
                host, port = self.target.split(":")
                with suppress(OSError):
                    far_reader, far_writer = await asyncio.open_connection(host, port)
                    line.ends.append(far_writer)
                    await asyncio.gather(
                        self._pump(line, reader, far_writer, OUTWARD),
                        self._pump(line, far_reader, writer, BACK),
                    )
        finally:
            self._lines.discard(line)
            for end in line.ends:
                end.close()

    async def _pump(self, line, reader, writer, direction):
        clock = asyncio.get_running_loop().time
        with suppress(OSError):
            while data := await reader.read(_CHUNK):
                if self.forgets_after and clock() - line.last_used > self.forgets_after:
                    line.is_silent = True
                line.last_used = clock()
                if not line.is_silent:
                    self._spring_trap(len(data), direction)
                if self.delay and not line.is_silent:
                    await asyncio.sleep(self.delay)
                if not line.is_silent:
                    writer.write(data)
                    await writer.drain()
        if not line.is_silent:
            writer.close()

    def _spring_trap(self, count, direction):
        if self._trap and self._trap[1] == direction:
            self._trap[0] -= count
            if self._trap[0] < 0:
                (_, _, fault), self._trap = self._trap, None
                fault()
