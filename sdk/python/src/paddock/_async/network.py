"""What a sandbox may reach, and the ways to the servers in it."""

import socket
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import httpcore
import httpx

from .. import _errors
from .._call import Call, words
from .._errors import InvalidError, TooLargeError, UnavailableError
from .._models import ConnectionList, LeaseInfo
from .files import MAX_MEMORY_BYTES
from .handle import AsyncHandle


class AsyncNetwork(AsyncHandle):
    async def set_egress(self, allow: Sequence[str]) -> LeaseInfo:
        """Replace what the sandbox may reach, and cut the connections that are no longer allowed. [] is no network."""
        return await self._update(Call("PUT", self._path("egress"), body={"allow": words("allow", allow)}))

    async def reset_egress(self) -> LeaseInfo:
        """Let the sandbox reach all of the pool's list."""
        return await self._update(Call("DELETE", self._path("egress")))

    async def connections(self) -> ConnectionList:
        """List the latest connections that the sandbox made or was refused."""
        return await self._http.fetch(ConnectionList, Call("GET", self._path("connections")))

    def url(self, port: int) -> str:
        """Say where other HTTP and WebSocket clients reach a port. They must send `Client.headers`."""
        return self._http.config.addr + self._path("ports", port)

    async def request(
        self,
        port: int,
        method: str = "GET",
        path: str = "/",
        *,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        content: str | bytes | None = None,
        json: Any = None,
        timeout: float | None = 600,
        max_bytes: int = MAX_MEMORY_BYTES,
    ) -> httpx.Response:
        """Call an HTTP server in the sandbox, once, and return the reply whatever its status.

        A guest can imitate Paddock's errors, so none in a reply is raised: `refresh` says how the lease is.
        A compressed body stays compressed. `timeout` bounds each wait for the server, and raises TimeoutError.
        """
        base = self.url(port) + "/"
        sent = httpx.Headers(headers)
        if "Authorization" in sent:
            sent["Sandbox-Authorization"] = sent.pop("Authorization")
        sent.update(self._http.auth)
        try:
            url = httpx.URL(base + path.removeprefix("/"))
        except httpx.InvalidURL as error:
            raise InvalidError(f"{path!r} is not a path: {error}") from None
        if not url.raw_path.startswith(httpx.URL(base).raw_path):  # It would call the API itself.
            raise InvalidError(f"the path {path!r} climbs above the server's root")
        request = httpx.Request(
            method,
            url.copy_merge_params(params) if params else url,
            headers=sent,
            content=content,
            json=json,
            extensions={"timeout": self._http.extensions["timeout"] | {"read": timeout, "write": timeout}},
        )
        body = bytearray()
        try:
            async with self._http.send(request) as response:
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > max_bytes:
                        raise TooLargeError(f"the sandbox sent more than max_bytes, which is {max_bytes}")
        except UnavailableError as error:
            if isinstance(error.__cause__, httpx.ReadTimeout | httpx.WriteTimeout):
                raise TimeoutError(f"the server on port {port} was silent for {timeout} s") from None
            if not isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout):
                error.fault = None  # The guest's server can break the connection too.
            raise
        reply = httpx.Response(response.status_code, content=bytes(body), request=request)
        reply.headers = response.headers  # Set afterwards, or httpx would decompress the body, with no limit.
        return reply

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator["AsyncTunnel"]:
        """Open a TCP connection to a port on the sandbox's loopback. If nothing listens, it raises NotFoundError."""
        call = Call("POST", self._path("tunnels", port))
        call.headers |= {"Connection": "Upgrade", "Upgrade": "tcp"}
        budget = self._http.retry_budget()
        async with AsyncExitStack() as stack:
            while True:
                try:
                    response = await stack.enter_async_context(self._http.attempt(call))
                    break
                except UnavailableError as error:
                    await self._http.wait_out(error, budget)
            if response.status_code != 101:
                raise _errors.foreign(response.status_code, b"a proxy must pass on HTTP/1.1 upgrades")
            yield AsyncTunnel(response.extensions["network_stream"])


class AsyncTunnel:
    """A TCP connection to a server in a sandbox. As a socket does, it raises ConnectionError and TimeoutError."""

    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int = 65536, *, timeout: float | None = None) -> bytes:
        """Wait for some bytes. b"" is the end."""
        with _like_a_socket():
            return await self._stream.read(max_bytes, timeout)

    async def write(self, data: bytes, *, timeout: float | None = None) -> None:
        """Send all of `data`."""
        with _like_a_socket():
            await self._stream.write(data, timeout)

    def close_write(self) -> None:
        """Give the server end of input, and leave its reply to be read."""
        original = self._stream.get_extra_info("socket")
        # Through a duplicate, because an SSLSocket's own shutdown also stops it from decrypting.
        with socket.fromfd(original.fileno(), original.family, original.type) as duplicate:
            duplicate.shutdown(socket.SHUT_WR)


@contextmanager
def _like_a_socket() -> Iterator[None]:
    try:
        yield
    except httpcore.TimeoutException:
        raise TimeoutError("the tunnel timed out") from None
    except httpcore.NetworkError as error:
        raise ConnectionError(f"the tunnel broke: {error}") from error
