"""The client of a cluster."""

import functools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from .._call import Call, LeaseOptions, LocalPath, annotation, label_query, lease_body, path, snapshot_id, words
from .._config import DEFAULT_RETRY_FOR, configure
from .._errors import InvalidError
from .._keeper import keeper
from .._load import load_lines
from .._models import Activity, LeaseInfo, Node, Pool, Snapshot, State, UsageReport, Volume
from . import runtime
from .http import AsyncHTTP
from .lease import AsyncGroup, AsyncLease, lease_group
from .templates import AsyncTemplates
from .tenants import AsyncTenants

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncClient(AsyncTemplates, AsyncTenants):
    """Calls a cluster. It is safe for concurrent use, has no limit on calls at once, and can be pickled.

    Args:
        addr: An allocator's URL; PADDOCK_ADDR.
        token: PADDOCK_TOKEN.
        retry_for: Seconds for which a call waits out a dropped connection or an outage. Nothing runs twice.
        ca_file: The certificates to trust for HTTPS, in place of the usual ones; PADDOCK_CA_FILE.
    """

    def __init__(
        self,
        addr: str | None = None,
        token: str | None = None,
        *,
        retry_for: float = DEFAULT_RETRY_FOR,
        ca_file: LocalPath | None = None,
    ) -> None:
        self._http = AsyncHTTP(configure(addr, token, retry_for, ca_file))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.addr}>"

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Release the leases that are owned through this client, and close its idle connections."""
        await runtime.offload(functools.partial(keeper.release_owned, self._http))
        await self._http.connections.aclose()

    @property
    def addr(self) -> str:
        """The allocator's URL."""
        return self._http.config.addr

    @property
    def headers(self) -> dict[str, str]:
        """The headers that carry the token, for other clients of a `Lease.url`."""
        return dict(self._http.auth)

    async def lease(self, **options: "Unpack[LeaseOptions]") -> AsyncLease:
        """Lease a sandbox that is ready for a command, and own it. `LeaseOptions` describes the arguments."""
        body = lease_body(options)
        call = Call("POST", path("leases"), body=body, key=options.get("idempotency_key"))
        return AsyncLease(self._http, await self._http.fetch(LeaseInfo, call), body["ttl_seconds"])._own()

    async def group(self, count: int, **options: "Unpack[LeaseOptions]") -> AsyncGroup:
        """Lease `count` sandboxes that are alike, all or none, and own them."""
        body = lease_body(options) | {"count": count}
        call = Call("POST", path("lease-groups"), body=body, key=options.get("idempotency_key"))
        return await lease_group(self._http, call, body["ttl_seconds"])

    async def attach(self, id: str) -> AsyncLease:
        """Find a lease by its id, without owning it."""
        return AsyncLease(self._http, await self._http.fetch(LeaseInfo, Call("GET", path("leases", id))))

    async def leases(
        self,
        labels: Mapping[str, str] | None = None,
        *,
        states: Sequence[State] | None = None,
        newest_first: bool = False,
    ) -> list[AsyncLease]:
        """List the leases that have all of `labels`, without owning them. By default: oldest first, none ended."""
        order = "newest" if newest_first else None
        query = {"label": label_query(labels), "state": words("states", states), "order": order}
        found = await self._http.fetch_pages(list[LeaseInfo], path("leases"), "leases", query)
        return [AsyncLease(self._http, info) for info in found]

    async def release_leases(self, labels: Mapping[str, str]) -> None:
        """Release every lease that has all of `labels`, whoever owns it."""
        if not labels:
            raise InvalidError("releasing by label takes at least one label")
        await self._http.read(Call("DELETE", path("leases"), query={"label": label_query(labels)}))

    async def annotate(
        self,
        lease: str,
        reward: float | None = None,
        labels: Mapping[str, str] | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> None:
        """Add a reward or labels to the trajectory of the lease with this id, however long ago it ended."""
        await self._http.read(annotation(lease, reward, labels, idempotency_key))

    async def trajectory(self, lease: str) -> list[dict[str, Any]]:
        """Read the records of what the lease with this id did, however long ago it ended."""
        return load_lines(await self._http.read(Call("GET", path("leases", lease, "trajectory"))))

    async def pools(self) -> list[Pool]:
        """List the pools."""
        return await self._http.fetch(list[Pool], Call("GET", path("pools")), "pools")

    async def usage(
        self,
        by: Sequence[str] | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        labels: Mapping[str, str] | None = None,
        pool: str | None = None,
        lease: str | None = None,
        tenant: str | None = None,
    ) -> UsageReport:
        """Sum usage by "tenant", "pool", "lease" or "label:KEY", by default over the last day.

        A time with no zone is local. Another `tenant`, or "*" for all, needs the scope admin.
        """
        period = {name: at.astimezone().isoformat() for name, at in [("since", since), ("until", until)] if at}
        query = {"by": words("by", by), "label": label_query(labels), "pool": pool, "lease": lease, "tenant": tenant}
        return await self._http.fetch(UsageReport, Call("GET", path("usage"), query={**query, **period}))

    async def nodes(self) -> list[Node]:
        """List the nodes that have slots of the tenant's pools."""
        return await self._http.fetch(list[Node], Call("GET", path("nodes")), "nodes")

    async def activity(self) -> Activity:
        """Count and time the tenant's calls of the last ten minutes, at the allocator that answers."""
        return await self._http.fetch(Activity, Call("GET", path("activity")))

    async def snapshot(self, snapshot: str | Snapshot) -> Snapshot:
        """Describe a snapshot, by its id or its name."""
        return await self._http.fetch(Snapshot, Call("GET", path("snapshots", snapshot_id(snapshot))))

    async def snapshots(self, lease: str | None = None) -> list[Snapshot]:
        """List the snapshots, or those of the lease with this id, oldest first."""
        return await self._http.fetch_pages(list[Snapshot], path("snapshots"), "snapshots", {"lease": lease})

    async def delete_snapshot(self, snapshot: str | Snapshot) -> None:
        """Delete a snapshot, if it exists, and leave the leases that started from it alone."""
        await self._http.read(Call("DELETE", path("snapshots", snapshot_id(snapshot))))

    async def create_volume(self, name: str) -> Volume:
        """Make an empty volume, or return the one that has the name."""
        return await self._http.fetch(Volume, Call("POST", path("volumes"), body={"name": name}))

    async def volume(self, name: str) -> Volume:
        """Describe a volume."""
        return await self._http.fetch(Volume, Call("GET", path("volumes", name)))

    async def volumes(self) -> list[Volume]:
        """List the volumes."""
        return await self._http.fetch(list[Volume], Call("GET", path("volumes")), "volumes")

    async def delete_volume(self, name: str) -> None:
        """Delete a volume that no lease has, and its files."""
        await self._http.read(Call("DELETE", path("volumes", name)))

    async def ping(self) -> None:
        """Return if the allocator is serving. It does not check the token."""
        await self._http.read(Call("GET", "/healthz"))

    async def metrics(self) -> str:
        """Read the allocator's metrics, as Prometheus text."""
        return (await self._http.read(Call("GET", "/metrics"))).decode()

    async def openapi(self) -> str:
        """Read the allocator's description of its API, as YAML."""
        return (await self._http.read(Call("GET", path("openapi.yaml")))).decode()
