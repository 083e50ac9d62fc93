"""What the SDK's tests share: both clients behind one face, and a network that breaks on demand."""

import asyncio
import contextlib
import inspect
import socket
import threading
import time
from urllib.parse import urlsplit

import paddock

# How long a test waits for what should take a moment.
PATIENCE = 120


def eventually(check, every=0.05):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := check()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(every)
    return outcome


@contextlib.contextmanager
def connected(lease):
    """Holds a connection into the sandbox, which a pause, a snapshot or a fork then loses."""
    serve = "import socket, time; s = socket.create_server(('', 7777)); print(flush=True); time.sleep(3600)"
    server = lease.start(["python3", "-c", serve])
    next(server.output())
    with lease.connect(7777):
        yield
    server.kill()


def disturb(lease):
    """Gives the lease the mark connection_cut, between two commands."""
    with connected(lease):
        lease.pause()
        lease.resume()


class Blocking:
    """Gives an object of the asyncio client the face of its blocking twin, so that one test serves both."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def _settle(self, value):
        if inspect.isawaitable(value):
            return self._settle(self._runner.get_loop().run_until_complete(value))
        if isinstance(value, list):
            return [self._settle(item) for item in value]
        if inspect.isasyncgen(value) or "Async" in type(value).__name__:
            return Blocking(value, self._runner)
        return value

    def __getattr__(self, name):
        member = getattr(self._inner, "aclose" if name == "close" else name)
        return (lambda *args, **kwargs: self._settle(member(*args, **kwargs))) if callable(member) else member

    def __enter__(self):
        return self._settle(self._inner.__aenter__())

    def __exit__(self, *exception):
        return self._settle(self._inner.__aexit__(*exception))

    def __getitem__(self, index):
        return self._settle(self._inner[index])

    def __iter__(self):
        if not inspect.isasyncgen(self._inner):
            yield from self[:]
            return

        async def step():
            return await anext(self._inner, None)

        while (item := self._settle(step())) is not None:
            yield item


@contextlib.contextmanager
def open_client(flavour, *args, **kwargs):
    """Opens a "blocking" or an "asyncio" client."""
    if flavour == "blocking":
        with paddock.Client(*args, **kwargs) as client:
            yield client
    else:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        with runner, Blocking(paddock.AsyncClient(*args, **kwargs), runner) as client:
            yield client


FLAVOURS = ["blocking", "asyncio"]


class Wire:
    """A TCP proxy to the cluster, with TLS in front if it is given a context."""

    def __init__(self, addr, tls=None):
        self._upstream = urlsplit(addr).hostname, urlsplit(addr).port
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.addr = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.accepted = self.cuts = 0
        # While this is set, each request's connection is closed before the cluster sees any of it.
        self.down = False
        self._cut_after = None
        threading.Thread(target=self._serve, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self, after=0):
        """Breaks one connection, once the cluster has replied with that many more bytes."""
        self._cut_after = after

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.accepted += 1
                threading.Thread(target=asyncio.run, args=(self._carry(near),), daemon=True).start()

    async def _carry(self, near):
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        with contextlib.suppress(OSError):
            transport, _ = await loop.connect_accepted_socket(lambda: protocol, near, ssl=self._tls)
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            far_reader, far_writer = await asyncio.open_connection(*self._upstream)
            requests = asyncio.create_task(self._requests(reader, far_writer))
            with contextlib.suppress(OSError):
                await self._replies(far_reader, writer)
            requests.cancel()
            far_writer.close()
            writer.close()
            await writer.wait_closed()

    async def _requests(self, reader, writer):
        with contextlib.suppress(OSError):
            while (data := await reader.read(1 << 16)) and not self.down:
                writer.write(data)
                await writer.drain()
            writer.write_eof()

    async def _replies(self, reader, writer):
        while data := await reader.read(1 << 16):
            if self._cut_after is not None:
                if len(data) > self._cut_after:
                    writer.write(data[: self._cut_after])
                    self._cut_after, self.cuts = None, self.cuts + 1
                    return
                self._cut_after -= len(data)
            writer.write(data)
            await writer.drain()
