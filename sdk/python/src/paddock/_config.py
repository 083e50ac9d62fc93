"""How to reach a cluster, and how long to wait for one that does not answer."""

import functools
import ipaddress
import os
import random
import socket
import ssl
import time
import urllib.request
from dataclasses import dataclass, field
from typing import Any

import httpx

from ._errors import InvalidError

# Outlasts the restart of an allocator or a driver, and the time that it takes to declare a node lost.
DEFAULT_RETRY_FOR = 60.0

# A call lasts as long as its command, so reads have no timeout. These find a peer that has vanished.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}.items()
    if hasattr(socket, name)
]


@dataclass(frozen=True)
class Config:
    """All that a pickled handle needs to call its cluster from another process."""

    addr: str
    token: str = field(repr=False)
    retry_for: float
    ca_file: str | None

    def transport_options(self) -> dict[str, Any]:
        url = httpx.URL(self.addr)
        return {
            "verify": _trust(url.scheme, self.ca_file),
            "proxy": _proxy(url),
            "socket_options": _KEEPALIVE,
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=1, keepalive_expiry=60),
        }


def configure(addr: str | None, token: str | None, retry_for: float, ca_file: str | os.PathLike[str] | None) -> Config:
    given = (os.environ.get("PADDOCK_ADDR", "") if addr is None else addr).strip()
    token = (os.environ.get("PADDOCK_TOKEN", "") if token is None else token).strip()
    if not given:
        raise InvalidError("no cluster address: set PADDOCK_ADDR, or source the env file that 'paddock dev' writes")
    try:
        url = httpx.URL(given if "://" in given else "http://" + given)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535 or set(given) & set("?#@ "):
        raise InvalidError(f"the cluster address {given!r} is not of the form http://HOST:PORT")
    if not (token.isascii() and token.isprintable()):
        raise InvalidError("the token holds a character that no token has: check PADDOCK_TOKEN")
    if not retry_for >= 0:
        raise InvalidError(f"retry_for must be 0 or more seconds, not {retry_for}")
    if ca_file is None:
        ca_file = os.environ.get("PADDOCK_CA_FILE") or None
    return Config(str(url).rstrip("/"), token, retry_for, None if ca_file is None else os.path.abspath(ca_file))


@functools.cache
def _trust(scheme: str, ca_file: str | None) -> ssl.SSLContext:
    """Share a context between connections, since loading the roots costs more than many calls."""
    if scheme == "http":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else httpx.create_ssl_context()
    except OSError as error:
        raise InvalidError(f"cannot load the certificates of {ca_file or 'SSL_CERT_FILE'}: {error}") from error


def _proxy(url: httpx.URL) -> str | None:
    """Follow HTTP_PROXY, HTTPS_PROXY and NO_PROXY as the CLI does, which never uses a proxy for loopback."""
    try:
        local = ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        local = url.host == "localhost"
    if local or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return proxy if proxy is None or "://" in proxy else "http://" + proxy


class RetryBudget:
    """What remains of one call's time for outages."""

    _FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
    # The most that a request that was sent counts for. A longer one was mostly waiting for its command.
    _ATTEMPT_COST = 5.0
    # Not the module's generator, whose sequence a trainer has seeded.
    _random = random.SystemRandom()

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._pause = 0.0
        self._began = time.monotonic()

    def pause(self, *, sent: bool) -> float | None:
        """Say how long to wait after a failed attempt, or None if it was the last."""
        if self._left <= 0:
            return None
        self._pause = min(max(2 * self._pause, self._FIRST_PAUSE), self._LONGEST_PAUSE)
        pause = self._random.uniform(self._pause / 2, self._pause)
        now = time.monotonic()
        spent = now - self._began
        self._left -= pause + (min(spent, self._ATTEMPT_COST) if sent else spent)
        self._began = now + pause
        return pause
