"""Starts an image's ENTRYPOINT, and finds one that fails before an agent could be blamed for what is missing."""

# Harbor ships no types.
# mypy: disable-error-code="import-untyped"

import asyncio
import time
from contextlib import aclosing, suppress
from typing import Any

from harbor.environments.base import SandboxBuildFailedError

from .. import AsyncLease, AsyncProcess, PaddockError, Template

_HANDED_OVER = "paddock: the ENTRYPOINT has started its command"
_PATIENCE_SECONDS = 5
_TAIL_BYTES = 1000

# The digests of templates whose ENTRYPOINT keeps running by itself, so that only a first trial waits for it.
_never_hands_over: set[str] = set()


class Entrypoint:
    def __init__(self, process: AsyncProcess) -> None:
        self._process, self._tail, self._began = process, b"", time.monotonic()

    @classmethod
    async def start(cls, lease: AsyncLease, template: Template) -> "Entrypoint":
        """Return once it has ended or has started its command, or has had some seconds for that."""
        # Harbor replaces the image's CMD with a sleep, and keeps its ENTRYPOINT.
        argv = [*template.config.entrypoint, "sh", "-c", f"echo '{_HANDED_OVER}'; exec sleep infinity"]
        entrypoint = cls(await lease.start(argv, merge_stderr=True))
        if template.digest not in _never_hands_over:
            try:
                await asyncio.wait_for(entrypoint._follow(), _PATIENCE_SECONDS)
            except TimeoutError:
                _never_hands_over.add(template.digest)
        return entrypoint

    async def check(self) -> None:
        """Raise if it has failed. Under Docker that would have stopped the container."""
        ended = (await self._process.refresh()).exit
        if ended is not None and ended.exit_code != 0 and ended.verdict == "sound":
            await self._follow()
            output = self._tail.decode(errors="replace").strip()
            raise SandboxBuildFailedError(f"the image's ENTRYPOINT exited with {ended.exit_code}: {output}")

    async def failed_within(self) -> float | None:
        """Return its age in seconds if it has failed."""
        try:
            ended = (await self._process.refresh()).exit
        except PaddockError:
            return None  # The grade will tell what is wrong with the sandbox.
        return None if ended is None or ended.exit_code == 0 else time.monotonic() - self._began

    async def outlive(self, seconds: float) -> None:
        """Raise if it fails before it has that age."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), seconds - (time.monotonic() - self._began))
        await self.check()

    async def _follow(self) -> None:
        self._tail = b""
        pieces: Any = self._process.output()
        async with aclosing(pieces):
            async for piece in pieces:
                self._tail = self._tail[-_TAIL_BYTES:] + piece.data
                if _HANDED_OVER.encode() in self._tail:
                    break
        self._tail = self._tail[-_TAIL_BYTES:]
