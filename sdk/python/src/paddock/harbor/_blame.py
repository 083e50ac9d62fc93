"""Tells Harbor whose fault a failure is. It goes by an exception's name, and grades after one it does not know."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from .. import AsyncLease, ConflictError, LeaseEndedError, LeaseInfo, NotFoundError, PaddockError


class RuntimeRequestError(RuntimeError):
    """Paddock failed. By this name Harbor knows to leave the trial without a reward, and that it may try again."""


class SandboxBrokenError(RuntimeError):
    """The agent killed its sandbox, or ran it out of memory. No verifier can run, and a trainer should score 0."""


class Witness:
    """Remembers a fault of the platform, so that an agent that swallows the error still gets no reward."""

    def __init__(self, lease: AsyncLease) -> None:
        self._lease = lease
        self._fault: str | None = None

    @asynccontextmanager
    async def call(self) -> AsyncIterator[AsyncLease]:
        """Yield the lease, and turn the SDK's errors into ones whose names mean to Harbor what they should."""
        self._check()
        try:
            yield self._lease
        except PaddockError as error:
            info = await self.confirm()
            # No verdict tells of an outage, or that somebody else has ended or paused the lease.
            taken = isinstance(error, LeaseEndedError | ConflictError) and info.state != "running"
            if error.fault == "platform" or taken:
                self._fail(error.message)
            kind = FileNotFoundError if isinstance(error, NotFoundError) else RuntimeError
            raise kind(error.message) from error

    async def confirm(self) -> LeaseInfo:
        """Raise unless the node's verdict on all that has happened in the lease is sound."""
        self._check()
        try:
            info = await self._lease.refresh()
        except PaddockError as error:
            self._fail(error.message)
        if info.verdict == "guest":
            raise SandboxBrokenError(_describe(info))
        if info.verdict != "sound":
            self._fail(_describe(info))
        return info

    def _fail(self, why: str) -> NoReturn:
        self._fault = why
        raise RuntimeRequestError(why)

    def _check(self) -> None:
        if self._fault is not None:
            raise RuntimeRequestError(self._fault)


def _describe(info: LeaseInfo) -> str:
    if info.disturbed:
        return f"the platform disturbed lease {info.id}: {', '.join(info.disturbed)}"
    return ": ".join(filter(None, [f"lease {info.id} is {info.state}", info.reason, info.detail]))
