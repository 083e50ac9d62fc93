"""Leases, and groups of them."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

from .._call import DEFAULT_TTL, Call, annotation, snapshot_id
from .._errors import NotFoundError, UnavailableError
from .._keeper import keeper, log
from .._load import load, load_lines
from .._models import LeaseInfo, Snapshot, Usage
from . import runtime
from .commands import AsyncCommands
from .files import AsyncFiles
from .grading import AsyncGrading
from .http import AsyncHTTP
from .network import AsyncNetwork

if TYPE_CHECKING:
    from typing_extensions import Self


class AsyncLease(AsyncCommands, AsyncFiles, AsyncGrading, AsyncNetwork):
    """A handle on one leased sandbox. It is safe for concurrent use.

    A handle that made its lease, or adopted it, owns it: the lease is renewed in the background,
    and released at the end of a `with`, of its client or of the process. A pickled copy owns nothing.

    Attributes:
        info: The lease as of the last call that returned it. `refresh` reads it again.
    """

    def __init__(self, http: AsyncHTTP, info: LeaseInfo, ttl: float = DEFAULT_TTL) -> None:
        self._http, self.info, self._ttl = http, info, ttl

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} of {self.info.template} in pool {self.info.pool}>"

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self.owned:
            return
        try:
            await self.release()
        except UnavailableError as error:  # The block's outcome, such as a reward, stands.
            log.warning("cannot release lease %s for now: %s", self.id, error)

    @property
    def owned(self) -> bool:
        """Whether this handle, in this process, renews the lease and will release it."""
        return keeper.holds(self.id, self)

    async def adopt(self, *, ttl: float | None = None) -> "AsyncLease":
        """Own the lease from now on, and return this handle. An owner elsewhere still releases it, unless it detaches.

        The TTL becomes `ttl`, or else the one that this handle knows: 600 for one from `Client.attach`.
        """
        await self.renew(ttl=self._ttl if ttl is None else ttl)
        return self._own()

    def detach(self) -> None:
        """Stop owning the lease in this process. It lasts until somebody releases it, or its TTL runs out."""
        keeper.forget(self.id)

    async def release(self) -> None:
        """End the lease, whoever owns it. One that has ended already is no error."""
        keeper.give_up(self.id)
        with suppress(NotFoundError):  # It may have ended so long ago that the cluster has forgotten it.
            await self._http.read(Call("DELETE", self._path()))
        keeper.forget(self.id)

    async def refresh(self) -> LeaseInfo:
        """Read the lease, without starting its TTL again."""
        return await self._update(Call("GET", self._path()))

    async def usage(self) -> Usage:
        """Read how much CPU time, memory and disk the sandbox has used."""
        return await self._http.fetch(Usage, Call("GET", self._path("usage")))

    async def annotate(
        self,
        reward: float | None = None,
        labels: Mapping[str, str] | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> None:
        """Add a reward or labels to the lease's trajectory, also after its end."""
        await self._http.read(annotation(self.id, reward, labels, idempotency_key))

    async def trajectory(self) -> list[dict[str, Any]]:
        """Read the records of what the lease did, also after its end."""
        return load_lines(await self._http.read(Call("GET", self._path("trajectory"))))

    async def renew(self, *, ttl: float | None = None) -> LeaseInfo:
        """Start the TTL again, and optionally change it."""
        info = await self._update(Call("POST", self._path("renew"), body={"ttl_seconds": ttl}))
        if ttl is not None:
            self._ttl = ttl
            keeper.retime(self.id, ttl)
        return info

    async def reset(self, snapshot: str | Snapshot | None = None, *, idempotency_key: str | None = None) -> LeaseInfo:
        """Swap the sandbox for a new one: of `snapshot`, or else of what the lease started from."""
        body = {"snapshot": snapshot and snapshot_id(snapshot)}
        return await self._update(Call("POST", self._path("reset"), body=body, key=idempotency_key))

    async def snapshot(
        self,
        name: str | None = None,
        *,
        ttl: float | None = None,
        durable: bool = True,
        idempotency_key: str | None = None,
    ) -> Snapshot:
        """Save the sandbox's memory, processes and files.

        It is kept for `ttl` seconds: by default for ever with a name, and a day without.
        With `durable=False` the call returns before the store has it.
        """
        body = {"name": name, "ttl_seconds": ttl, "async": not durable}
        return await self._http.fetch(Snapshot, Call("POST", self._path("snapshots"), body=body, key=idempotency_key))

    async def fork(
        self,
        count: int,
        *,
        wait: float | None = None,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
        drop_connections: bool = False,
        idempotency_key: str | None = None,
    ) -> "AsyncGroup":
        """Copy the sandbox into `count` new leases, all or none, which the caller owns.

        No copy has the sandbox's connections. If any is open, the copies have the verdict "platform",
        unless `drop_connections` says that the loss is expected.
        """
        ttl = self._ttl if ttl is None else ttl
        body = {
            "count": count,
            "wait_seconds": wait,
            "ttl_seconds": ttl,
            "labels": labels,
            "drop_connections": drop_connections or None,
        }
        return await lease_group(self._http, Call("POST", self._path("fork"), body=body, key=idempotency_key), ttl)

    async def pause(self, *, ttl: float | None = None) -> LeaseInfo:
        """Write the sandbox to the store, and give up its slot. The lease ends if it stays paused for `ttl` seconds."""
        return await self._update(Call("POST", self._path("pause"), body={"ttl_seconds": ttl}))

    async def resume(self, *, pool: str | None = None, wait: float | None = None) -> LeaseInfo:
        """Give a paused lease a slot again. This also acknowledges a rollback."""
        return await self._update(Call("POST", self._path("resume"), body={"pool": pool, "wait_seconds": wait}))

    def _own(self) -> "AsyncLease":
        keeper.keep(self._http.config, self.id, self._ttl, handle=self, owner=self._http)
        return self


class AsyncGroup(Sequence[AsyncLease]):
    """Leases that were granted together. The end of a `with` releases those that it still owns."""

    def __init__(self, id: str, leases: list[AsyncLease]) -> None:
        self.id, self._leases = id, leases

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} of {len(self)} leases>"

    def __len__(self) -> int:
        return len(self._leases)

    @overload
    def __getitem__(self, index: int) -> AsyncLease: ...

    @overload
    def __getitem__(self, index: slice) -> list[AsyncLease]: ...

    def __getitem__(self, index: int | slice) -> AsyncLease | list[AsyncLease]:
        return self._leases[index]

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()

    async def release(self) -> None:
        """Release the leases that these handles own. One that cannot be reached is tried again in the background."""
        await runtime.offload(functools.partial(keeper.release, [lease.id for lease in self if lease.owned]))


async def lease_group(http: AsyncHTTP, call: Call, ttl: float) -> AsyncGroup:
    def convert(reply: Any) -> AsyncGroup:
        return AsyncGroup(reply["id"], [AsyncLease(http, load(LeaseInfo, one), ttl)._own() for one in reply["leases"]])

    return await http.parse(call, convert)
