"""Tenants, their quotas and their tokens. All but `own_tenant` need a token with the scope admin."""

from collections.abc import Sequence

from .._call import Call, path, words
from .._models import Scope, Template, Tenant, Token
from .http import AsyncHTTP


class AsyncTenants:
    """The part of a client that deals with tenants."""

    _http: AsyncHTTP

    async def own_tenant(self) -> Tenant:
        """Describe this token's tenant, with its quota and what it uses."""
        return await self._http.fetch(Tenant, Call("GET", path("tenant")))

    async def tenant(self, name: str) -> Tenant:
        """Describe a tenant, with what it uses."""
        return await self._http.fetch(Tenant, Call("GET", path("tenants", name)))

    async def tenants(self) -> list[Tenant]:
        """List the tenants."""
        return await self._http.fetch(list[Tenant], Call("GET", path("tenants")), "tenants")

    async def put_tenant(
        self, name: str, *, leases: int | None = None, storage_bytes: int | None = None, volumes: int | None = None
    ) -> Tenant:
        """Make a tenant, or replace its whole quota. None is no limit."""
        limits = {"leases": leases, "storage_bytes": storage_bytes, "volumes": volumes}
        quota = {kind: limit for kind, limit in limits.items() if limit is not None}
        return await self._http.fetch(Tenant, Call("PUT", path("tenants", name), body={"quota": quota}))

    async def delete_tenant(self, name: str) -> None:
        """Delete a tenant that has no leases and no volumes, with its tokens, templates and snapshots."""
        await self._http.read(Call("DELETE", path("tenants", name)))

    async def share_template(self, tenant: str, template: str) -> Template:
        """Give a tenant the present build of one of the default tenant's templates."""
        call = Call("POST", path("tenants", tenant, "templates"), body={"template": template})
        return await self._http.fetch(Template, call)

    async def create_token(
        self, tenant: str, *, name: str | None = None, scopes: Sequence[Scope] | None = None, ttl: float | None = None
    ) -> Token:
        """Make a token, by default with the scopes leases and templates. Only this result has its `secret`."""
        body = {"tenant": tenant, "name": name, "scopes": words("scopes", scopes), "ttl_seconds": ttl}
        return await self._http.fetch(Token, Call("POST", path("tokens"), body=body, once=True))

    async def tokens(self, tenant: str | None = None) -> list[Token]:
        """List the tokens, or those of one tenant, oldest first."""
        return await self._http.fetch(list[Token], Call("GET", path("tokens"), query={"tenant": tenant}), "tokens")

    async def revoke_token(self, id: str) -> None:
        """Revoke a token by its id, and cut its calls."""
        await self._http.read(Call("DELETE", path("tokens", id)))
