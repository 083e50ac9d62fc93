"""Tells Harbor whose fault a failure is. It goes by an exception's name, and grades after one it does not know."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from .. import AsyncLease, LeaseInfo, NotFoundError, PaddockError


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
            if error.fault == "platform":
                self._fault = self._fault or error.message
            await self.confirm()
            kind = FileNotFoundError if isinstance(error, NotFoundError) else RuntimeError
            raise kind(error.message) from error

    def note(self, disturbed: Sequence[str]) -> None:
        """Raise if a result says that the platform disturbed it, or anything before it did."""
        if disturbed:
            self._fault = self._fault or f"the platform disturbed the sandbox: {', '.join(disturbed)}"
        self._check()

    async def confirm(self) -> None:
        """Raise unless the lease vouches for all that has happened in it."""
        self._check()
        try:
            info = await self._lease.refresh()
        except PaddockError as error:
            self._fault = error.message
            raise RuntimeRequestError(self._fault) from error
        self.note(info.disturbed)
        if info.fault == "guest":
            raise SandboxBrokenError(_describe(info))
        # A lease that Nomad has drained goes on with its next call.
        if info.state != "running" and (info.state, info.reason) != ("paused", "drained"):
            self._fault = _describe(info)
            self._check()

    def _check(self) -> None:
        if self._fault is not None:
            raise RuntimeRequestError(self._fault)


def _describe(info: LeaseInfo) -> str:
    return ": ".join(filter(None, [f"lease {info.id} is {info.state}", info.reason, info.detail]))
