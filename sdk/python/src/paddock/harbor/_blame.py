"""Tells Harbor whose fault a failure is. It goes by an exception's name, and grades after one it does not know."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from .. import AsyncLease, ConflictError, LeaseEndedError, LeaseInfo, NotFoundError, PaddockError


class RuntimeRequestError(RuntimeError):
    """Paddock failed. By this name Harbor knows to leave the trial without a reward, and that it may try again."""


class SandboxBrokenError(RuntimeError):
    """The agent killed its sandbox, or ran it out of memory. The trial scores 0."""


class SandboxRefusedError(RuntimeError):
    """A sound sandbox could not do what it was asked, as when its disk is full or a command has a NUL."""


class CheckedLease:
    """Remembers what went wrong in a lease, so that an agent that swallows the error gains nothing.

    Attributes:
        broken: Says how the guest broke its sandbox, once a call has found that.
    """

    def __init__(self, lease: AsyncLease) -> None:
        self._lease = lease
        self._fault: str | None = None
        self.broken: str | None = None

    @asynccontextmanager
    async def call(self) -> AsyncIterator[AsyncLease]:
        """Yield the lease, and turn the SDK's errors into ones whose names mean to Harbor what they should."""
        self.check()
        try:
            yield self._lease
        except PaddockError as error:
            info = await self.confirm()
            # No verdict tells of an outage, or that somebody else has ended or paused the lease.
            taken = isinstance(error, LeaseEndedError | ConflictError) and info.state != "running"
            if error.fault == "platform" or taken:
                self.fail(error.message)
            kind = FileNotFoundError if isinstance(error, NotFoundError) else SandboxRefusedError
            raise kind(error.message) from error

    async def confirm(self) -> LeaseInfo:
        """Raise unless the node's verdict on all that has happened in the lease is sound."""
        self.check()
        try:
            info = await self._lease.refresh()
        except PaddockError as error:
            self.fail(error.message)
        if info.verdict == "guest":
            self.broken = _describe(info)
            raise SandboxBrokenError(self.broken)
        if info.verdict != "sound":
            self.fail(_describe(info))
        return info

    def fail(self, why: str) -> NoReturn:
        """Raise a fault of the platform, now and in every later call."""
        self._fault = why
        raise RuntimeRequestError(why)

    def check(self) -> None:
        """Raise the fault of the platform that an earlier call met, if any did."""
        if self._fault is not None:
            raise RuntimeRequestError(self._fault)


def _describe(info: LeaseInfo) -> str:
    if info.disturbed:
        return f"the platform disturbed lease {info.id}: {', '.join(info.disturbed)}"
    return ": ".join(filter(None, [f"lease {info.id} is {info.state}", info.reason, info.detail]))
