"""Harbor's environment class."""

# Harbor ships no types.
# mypy: disable-error-code="import-untyped", allow-subclassing-any

import asyncio
import hashlib
import re
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkPolicy
from harbor.models.trial.paths import EnvironmentPaths
from pydantic import Field, field_validator

from .. import AsyncClient, AsyncLease, Client, NotFoundError, PaddockError, Template
from . import _demands
from ._blame import RuntimeRequestError, Witness

_ROOT = "0:0"  # It needs no /etc/passwd.
# The API's limits. Harbor keeps the real time, for the start of an environment and for each phase.
_MAX_WAIT, _MAX_TIMEOUT, _MAX_OUTPUT_BYTES = 3600, 86400, 16 << 20
_BUILD_LOG_CHARACTERS = 2000


def _called_by_verifier() -> bool:
    """Harbor does not say which phase a command is of, and an agent could imitate the text of the verifier's."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("harbor.verifier.") for name in modules)


class PaddockOptions(EnvironmentOptions):
    """What `--ek NAME=VALUE` can set."""

    pools: list[str] = Field(
        default=["default"],
        min_length=1,
        description="Pools, parted by commas. A task gets the smallest that has its CPUs, memory and disk.",
    )
    best_effort: bool = Field(
        default=False, description="Run a task even if its pool lacks its resources or its network, with a warning."
    )

    @field_validator("pools", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return [name.strip() for name in str(value).split(",")] if isinstance(value, str | int) else value


class PaddockEnvironment(BaseEnvironment):
    """One trial's sandbox, in the cluster that PADDOCK_ADDR and PADDOCK_TOKEN name."""

    options_model = PaddockOptions
    options: PaddockOptions

    _client: AsyncClient | None = None
    _witness: Witness | None = None
    _pool_allows: list[str]

    @staticmethod
    def type() -> str:
        return "paddock"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            with Client(retry_for=5) as client:
                client.pools()
        except PaddockError as error:
            raise SystemExit(f"Paddock cannot be used: {error}") from None

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        # No addresses: a sandbox connects only to names, unless its programs use a proxy.
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            dynamic_network_policy=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        # A sandbox has its pool's limits, which may be above the task's: neither Harbor's limit nor its request.
        return EnvironmentResourceCapabilities(fractional_cpus=True)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)

    async def start(self, force_build: bool) -> None:
        await self.stop(delete=True)
        try:
            self._client = client = AsyncClient()
            dockerfile, context = self._recipe(force_build)
            pool = await self._choose_pool(client)
            template = await self._template(client, dockerfile, context, force_build)
            # Harbor bounds the wait, with the task's build_timeout_sec.
            labels = {"harbor.task": self.environment_name[:100], "harbor.trial": self.session_id[:100]}
            lease = await client.lease(
                pool=pool, template=template.ref, env=self._startup_env(), labels=labels, wait=_MAX_WAIT
            )
            self.logger.debug("Leased %s, of %s in pool %s", lease.id, template.name, pool)
            await self._prepare(lease, template)
        except PaddockError as error:
            kind = RuntimeRequestError if error.fault == "platform" or error.retryable else SandboxBuildFailedError
            raise kind(error.message) from error

    async def stop(self, delete: bool) -> None:
        """Release the lease. The template stays whatever `delete` says, since other trials share it."""
        client, self._client, self._witness = self._client, None, None
        if client is not None:
            await client.aclose()

    def _recipe(self, force_build: bool) -> tuple[str, Path | None]:
        """Return a Dockerfile's text, and its context unless it is only an image's name.

        A refusal comes here and not from the constructor, where it would end the whole job.
        """
        image, path, context = self.task_env_config.docker_image, self.environment_dir / DOCKERFILE_NAME, None
        if should_use_prebuilt_docker_image(self.environment_dir, docker_image=image, force_build=force_build):
            if not re.fullmatch(r"[!-~]+", image or ""):
                raise SandboxBuildFailedError(f"docker_image {image!r} is not a reference like python:3.13")
            dockerfile = f"FROM {image}\n"  # So a template of that name can stand in for the image.
        elif (self.environment_dir / COMPOSE_FILE_NAME).exists():
            dockerfile = ""
        else:
            dockerfile, context = path.read_text(encoding="utf-8-sig", errors="replace"), self.environment_dir
        if reason := _demands.refusal(self.environment_dir, dockerfile):
            raise SandboxBuildFailedError(reason)
        return dockerfile, context

    async def _choose_pool(self, client: AsyncClient) -> str:
        shapes = {pool.name: pool.shape for pool in await client.pools()}
        pool, shortfall = _demands.fit(
            {name: shapes.get(name) for name in self.options.pools},
            cpus=self._effective_cpus or 0,
            memory_mb=self._effective_memory_mb or 0,
            disk_mb=self._effective_storage_mb or 0,
        )
        self._go_without(shortfall)
        return pool

    def _go_without(self, shortfall: str | None) -> None:
        """Refuse a task that lacks something, as it could score 0 whatever its agent did."""
        if shortfall and not self.options.best_effort:
            raise SandboxBuildFailedError(
                f"{shortfall}: name a pool that has it in --ek pools=, or run with less by --ek best_effort=true"
            )
        if shortfall:
            self.logger.warning("%s runs with less than it asks for: %s", self.environment_name, shortfall)

    async def _template(self, client: AsyncClient, dockerfile: str, context: Path | None, force: bool) -> Template:
        if context is None:
            name = "harbor/" + hashlib.sha256(dockerfile.encode()).hexdigest()[:16]
        else:
            name = "harbor/" + await asyncio.to_thread(lambda: self.environment_id)
        if not force:
            with suppress(NotFoundError):
                return await client.template(name)
        tail: deque[str] = deque(maxlen=_BUILD_LOG_CHARACTERS)

        def log(text: str) -> None:
            tail.extend(text)
            self.logger.debug("%s", text.rstrip())

        try:
            return await client.build_template(
                name,
                dockerfile=context,
                dockerfile_text=None if context else dockerfile,
                shell=["bash", "-c"],  # Harbor's, whatever the image's SHELL.
                log=log,
            )
        except PaddockError as error:
            error.message = f"building {self.environment_dir}: {error.message}\n{''.join(tail)}".strip()
            raise

    async def _prepare(self, lease: AsyncLease, template: Template) -> None:
        # Only a lease can tell its pool's list. Nothing of the task has run yet.
        self._pool_allows = list(lease.info.egress.allow) if lease.info.egress else []
        policies = [self.network_policy, *self._phase_network_policies]
        for shortfall in dict.fromkeys(_demands.within(policy, self._pool_allows)[1] for policy in policies):
            self._go_without(shortfall)
        self._witness = Witness(lease)
        await self._apply_network_policy(self.network_policy)

        if workdir := self.task_env_config.workdir:
            await lease.make_dir(workdir)
        logs = EnvironmentPaths.for_os(self.os)
        made = await self.ensure_dirs(
            [logs.agent_dir, logs.verifier_dir, logs.artifacts_dir, *self._mount_targets(writable_only=True)]
        )
        if made is not None and made.return_code != 0:
            raise SandboxBuildFailedError(f"a task's image needs bash, mkdir, chmod and the user root: {made.stderr}")
        if entrypoint := template.config.entrypoint:
            # Harbor replaces the image's CMD with this, and keeps its ENTRYPOINT.
            await lease.start([*entrypoint, "sh", "-c", "sleep infinity"])
        await self._upload_environment_dir_after_start()

    @property
    def _started(self) -> Witness:
        if self._witness is None:
            raise RuntimeError("the environment has not been started")
        return self._witness

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        async with self._started.call() as lease:
            await lease.set_egress(_demands.within(network_policy, self._pool_allows)[0])

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user, witness = self._resolve_user(user), self._started
        grading = _called_by_verifier()
        async with witness.call() as lease:
            result = await lease.exec(
                command or ":",
                cwd=cwd or self.task_env_config.workdir,
                env=self._merge_env(env),
                user=None if user is None else str(user),
                timeout=min(timeout_sec or _MAX_TIMEOUT, _MAX_TIMEOUT),
                max_output_bytes=_MAX_OUTPUT_BYTES,
                grading=grading,
            )
        if grading or result.verdict != "sound":
            await witness.confirm()
        if result.truncated:
            self.logger.warning("A command wrote more than %d MiB, and the middle is lost", _MAX_OUTPUT_BYTES >> 20)
        if emit := self._output_callback():
            if result.stdout:
                await emit(result.stdout, "stdout")
            if result.stderr:
                await emit(result.stderr, "stderr")
        if result.exit_code is None:
            raise RuntimeError(f"Command timed out after {timeout_sec or _MAX_TIMEOUT} seconds")  # As with Docker.
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        async with self._started.call() as lease:
            await lease.upload_file(source_path, target_path, user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        async with self._started.call() as lease:
            await lease.upload_dir(source_dir, target_dir, user=_ROOT)

    # A reward leaves the sandbox by one of these two, so they return only if the lease vouches for it.

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        async with self._started.call() as lease:
            await lease.download_file(source_path, target_path)
        await self._started.confirm()

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        async with self._started.call() as lease:
            await lease.download_dir(source_dir, target_dir)
        await self._started.confirm()
