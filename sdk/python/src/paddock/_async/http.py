"""Sends calls, and repeats them through outages."""

import errno
import functools
import json
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import IO, Any, TypeVar

import httpx

from .. import _errors, _trace
from .._call import Call, Upload, position
from .._config import Config, RetryBudget
from .._errors import InvalidError, TooLargeError, UnavailableError
from .._load import load
from .._version import __version__
from . import runtime
from .connections import AsyncConnections

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20
_CONNECT_SECONDS = 30.0


class AsyncHTTP:
    """Sends calls to one cluster. `timeout` bounds each wait on a socket, and is only for calls that are quick."""

    def __init__(
        self, config: Config, timeout: float | None = None, connections: AsyncConnections | None = None
    ) -> None:
        self.config = config
        self.connections = connections or AsyncConnections(config)
        self.auth = {"Authorization": f"Bearer {config.token}"} if config.token else {}
        self._headers = {"User-Agent": f"paddock-python/{__version__}"} | self.auth
        self.extensions = {"timeout": httpx.Timeout(timeout, connect=timeout or _CONNECT_SECONDS).as_dict()}
        # Until the first reply, a failure to connect more likely means a wrong address than a restart.
        self.reached = False

    def __reduce__(self) -> tuple[Callable[[Config, bool], "AsyncHTTP"], tuple[Config, bool]]:
        return _unpickle, (self.config, self.reached)

    async def fetch(self, kind: type[T], call: Call, member: str | None = None) -> T:
        """Make a call whose reply, or that member of it, is a model."""
        return await self.parse(call, lambda reply: load(kind, reply[member] if member else reply))

    async def fetch_pages(self, kind: type[list[T]], path: str, member: str, query: dict[str, Any]) -> list[T]:
        items: list[T] = []
        cursor = None
        while cursor != "":
            call = Call("GET", path, query=query | {"limit": 1000, "next": cursor})
            page, cursor = await self.parse(call, lambda reply: (load(kind, reply[member]), reply["next"]))
            items += page
        return items

    async def parse(self, call: Call, convert: Callable[[Any], T]) -> T:
        body = await self.read(call)
        try:
            return convert(json.loads(body))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _errors.foreign(200, body) from error

    async def read(self, call: Call) -> bytes:
        budget = self.retry_budget()
        while True:
            try:
                async with self.attempt(call) as response:
                    return await response.aread()
            except UnavailableError as error:
                await self.wait_out(error, budget, once=call.once)

    async def download(self, call: Call, into: IO[bytes], max_bytes: int) -> None:
        """Write a reply's body to a file. After a break it starts again, if the file can go back."""
        start, budget = position(into), self.retry_budget()
        while True:
            size = 0
            try:
                async with self.attempt(call) as response:
                    async for chunk in response.aiter_raw():
                        if (size := size + len(chunk)) > max_bytes:
                            raise TooLargeError(f"the sandbox sent more than max_bytes, which is {max_bytes}")
                        into.write(chunk)
                    return
            except UnavailableError as error:
                await self.wait_out(error, budget, once=size > 0 and start is None)
                if size > 0 and start is not None:
                    try:
                        into.seek(start)
                        into.truncate()
                    except OSError:  # Such as a GzipFile, which seeks only forwards.
                        raise error from None

    @asynccontextmanager
    async def attempt(self, call: Call) -> AsyncIterator[httpx.Response]:
        """Send a call once, and give its reply if that is a success."""
        content = _stream(call.content) if isinstance(call.content, Upload) else call.content
        request = httpx.Request(
            call.method,
            self.config.addr + call.target,
            headers=self._headers | _trace.headers() | call.headers,
            content=content,
            extensions=self.extensions,
        )
        async with self.send(request) as response:
            if response.status_code >= 300:
                raise _errors.from_reply(response.status_code, await response.aread())
            yield response

    @asynccontextmanager
    async def send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        """Send a request once, and give its reply whatever the status."""
        try:
            async with self.connections.send(request) as response:
                self.reached = True
                yield response
        except httpx.TransportError as error:
            raise self._explain(error) from error

    def retry_budget(self) -> RetryBudget:
        return RetryBudget(self.config.retry_for)

    async def wait_out(self, error: UnavailableError, budget: RetryBudget, *, once: bool = False) -> None:
        """Pause before another attempt, or raise the error if there is to be none."""
        sent = not _never_sent(error.__cause__)
        if sent:
            again = not once
        elif isinstance(error.__cause__, httpx.ConnectTimeout):
            again = True  # The address may be right, and this process's own event loop too busy to notice.
        else:
            untrusted = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error))
            again = self.reached and not untrusted
        if not again or (pause := budget.pause(sent=sent)) is None:
            raise error
        await runtime.sleep(pause)

    def _explain(self, error: httpx.TransportError) -> _errors.PaddockError:
        *_, root = _causes(error)
        why = str(error) or str(root) or type(error).__name__
        if isinstance(error, httpx.LocalProtocolError):
            return InvalidError(f"the request is not valid HTTP: {why}")
        if not _never_sent(error):
            return _errors.unavailable(f"lost the connection to {self.config.addr}: {why}")
        advice = "is it running, and is the address right?"
        if any(isinstance(cause, OSError) and cause.errno == errno.EMFILE for cause in _causes(error)):
            advice = "each call in flight takes a file descriptor, so raise 'ulimit -n'"
        return _errors.unavailable(f"cannot reach Paddock at {self.config.addr} ({why}): {advice}")


_shared_connections = functools.cache(AsyncConnections)


def _unpickle(config: Config, reached: bool) -> AsyncHTTP:
    """Give all the copies in one process the same connections, so that a worker does not connect for each task."""
    http = AsyncHTTP(config, connections=_shared_connections(config))
    http.reached = reached
    return http


async def events(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Read one JSON object a line. httpx's own reader of lines also splits at U+0085, which JSON leaves bare."""
    rest = b""
    async for chunk in response.aiter_raw():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            try:
                event = dict(json.loads(line))
            except (ValueError, TypeError) as error:
                raise _errors.foreign(response.status_code, line) from error
            yield event


async def _stream(upload: Upload) -> AsyncIterator[bytes]:
    try:
        if upload.start is not None:
            upload.file.seek(upload.start)
        # read1 passes on what a pipe has, without waiting for a whole chunk.
        read = getattr(upload.file, "read1", upload.file.read)
        while chunk := await runtime.offload(lambda: read(_CHUNK_BYTES)):
            yield chunk
    except OSError as error:
        raise InvalidError(f"reading what was to be sent: {error}") from error


def _never_sent(error: BaseException | None) -> bool:
    return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    while cause is not None:
        yield cause
        cause = cause.__cause__ or cause.__context__
