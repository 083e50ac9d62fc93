"""Harbor's environment class."""

# Harbor ships no types.
# mypy: disable-error-code="import-untyped", allow-subclassing-any

import asyncio
import hashlib
import re
import tarfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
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
from harbor.models.task.config import HealthcheckConfig, NetworkPolicy
from harbor.models.trial.paths import EnvironmentPaths
from harbor.trial.trial import Trial
from harbor.verifier.verifier import Verifier
from pydantic import Field, field_validator

from .. import AsyncClient, AsyncLease, Client, Grade, NotFoundError, PaddockError, Template
from . import _demands, _oracle, _stack
from ._blame import CheckedLease, RuntimeRequestError, SandboxBrokenError, SandboxRefusedError
from ._entrypoint import Entrypoint
from ._verification import Rules, Verification, read_texts

_ROOT = "0:0"  # It needs no /etc/passwd.
# The API's limits. Harbor keeps the real time, for the start of an environment and for each phase.
_MAX_WAIT, _MAX_TIMEOUT, _MAX_OUTPUT_BYTES = 3600, 86400, 16 << 20
_BUILD_LOG_CHARACTERS = 2000


def _empty_dir(name: str, public: bool) -> bytes:
    """Return a tar of one directory."""
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.mtime = tarfile.DIRTYPE, 0o777 if public else 0o755, int(time.time())
    return entry.tobuf() + bytes(2 * tarfile.BLOCKSIZE)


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

    play_oracle: bool = Field(
        default=True, description="Play each task's solution once, and let agents change the tools that it changes."
    )
    reward_key: str | None = Field(
        default=None, description="The member of reward.json that is the reward, for tasks that name none."
    )
    reward_range: tuple[float, float] | None = Field(
        default=None, description="The least and the greatest reward, parted by a comma, for tasks that name none."
    )

    @field_validator("pools", "reward_range", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return [name.strip() for name in str(value).split(",")] if isinstance(value, str | int) else value


class PaddockEnvironment(BaseEnvironment):
    """One trial's sandbox, in the cluster that PADDOCK_ADDR and PADDOCK_TOKEN name."""

    options_model = PaddockOptions
    options: PaddockOptions

    _client: AsyncClient | None = None
    _checked: CheckedLease | None = None
    _pool_allows: list[str]
    _template_digest: str
    # The network that the sandbox started with, and the text files that the task has given it.
    _first_network: NetworkPolicy
    _given: dict[str, str]
    _entrypoint: Entrypoint | None = None
    _reference = _oracle.Reference()
    _verification: Verification | None = None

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
        client, self._client = self._client, None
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
        self._checked, self._template_digest = CheckedLease(lease), template.digest
        self._first_network, self._given = self.network_policy, {}
        await self._apply_network_policy(self.network_policy)

        if workdir := self.task_env_config.workdir:
            await lease.make_dir(workdir)
        logs = EnvironmentPaths.for_os(self.os)
        made = await self.ensure_dirs(
            [logs.agent_dir, logs.verifier_dir, logs.artifacts_dir, *self._mount_targets(writable_only=True)]
        )
        if made is not None and made.return_code != 0:
            raise SandboxBuildFailedError(f"a task's image needs bash, mkdir, chmod and the user root: {made.stderr}")
        self._entrypoint = await Entrypoint.start(lease, template) if template.config.entrypoint else None
        await self._upload_environment_dir_after_start()
        await self._check_entrypoint()

    async def _check_entrypoint(self) -> None:
        if self._entrypoint is not None:
            async with self._started.call():
                await self._entrypoint.check()

    @property
    def _started(self) -> CheckedLease:
        if self._client is None or self._checked is None:
            raise RuntimeError("the environment has not been started")
        return self._checked

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with suppress(SandboxBrokenError):  # Nothing runs there any more, and Harbor must get as far as the grade.
            async with self._started.call() as lease:
                await lease.set_egress(_demands.within(network_policy, self._pool_allows)[0])

    async def run_healthcheck(self, healthcheck: HealthcheckConfig | None = None) -> None:
        """Also play the task's oracle. No other call before the agent's is free of Harbor's time limits."""
        await super().run_healthcheck(healthcheck)
        trial = _stack.argument(Trial.run, "self")
        if healthcheck is not None or trial is None:
            return
        await self._check_entrypoint()
        guarded = "/" not in Rules.of(trial.task).may_change
        if not (guarded and self.options.play_oracle and _oracle.is_needed(trial)):
            return
        reference = _oracle.known(trial, self._template_digest)
        if reference is None:
            await self.stop(delete=True)
            reference = await _oracle.learn(trial, self._template_digest)
            await self.start(force_build=False)
            await super().run_healthcheck()
        self._reference = reference

    def _calling_verification(self) -> Verification | None:
        """Return the run of Harbor's own verifier that is calling, if one is. Another class may need the real calls."""
        verifier = _stack.argument(Verifier.verify, "self")
        if type(verifier) is not Verifier:
            return None
        if self._verification is None or self._verification.verifier is not verifier:
            trial = _stack.argument(Trial.run, "self")
            timeout = (
                _stack.argument(asyncio.wait_for, "timeout") if trial else verifier.task.config.verifier.timeout_sec
            )
            self._verification = Verification(verifier, trial, min(timeout or _MAX_TIMEOUT, _MAX_TIMEOUT))
        return self._verification

    async def _verify(self, verification: Verification, env: dict[str, str] | None) -> ExecResult:
        # A separate verifier judges what came from the agent's sandbox, and Harbor overlooks a failed download.
        played_in = verification.trial.agent_environment if verification.trial else self
        episode = played_in._checked or self._started
        episode.check()
        if episode.broken is not None:
            grade = Grade(status="sandbox_broken", reward=0.0, error=episode.broken)
        else:
            grade = await self._grade(verification, _oracle.learning.get() or played_in._reference, env)
        if grade.status != "ok":
            self.logger.warning("The grade of %s is %s: %s", self.environment_name, grade.status, grade.error)
        verification.hand_over(grade)
        return ExecResult(return_code=0)

    async def _grade(
        self, verification: Verification, reference: _oracle.Reference, env: dict[str, str] | None
    ) -> Grade:
        # The verifier may well end the ENTRYPOINT, so this is asked before it runs.
        lifetime = await self._entrypoint.failed_within() if self._entrypoint and verification.is_last() else None
        grade = await verification.grade(
            self._started,
            reference,
            cwd=self.task_env_config.workdir,
            files=self._given,
            verify_user=None if self.default_user is None else str(self.default_user),
            verify_env=self._merge_env(env),
            verify_egress=_demands.within(self.network_policy, self._pool_allows)[0],
            reward_key=self.options.reward_key,
            reward_range=self.options.reward_range,
        )
        if lifetime is not None:
            await self._retry_entrypoint(lifetime)
        return grade

    async def _retry_entrypoint(self, seconds: float) -> None:
        """Give an ENTRYPOINT that has failed as long again in a sandbox with no agent, and raise if it fails there."""
        await self.set_network_policy(self._first_network)
        await self.start(force_build=False)
        assert self._entrypoint is not None
        async with self._started.call():
            await self._entrypoint.outlive(seconds + 1)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if verification := self._calling_verification():
            if command.startswith(("rm -f ", "chmod +x ")):
                return ExecResult(return_code=0)
            return await verification.outlast_harbor(self._verify(verification, env))
        user, checked = self._resolve_user(user), self._started
        grading = _stack.argument(Verifier.verify, "self") is not None
        async with checked.call() as lease:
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
            await checked.confirm()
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
        if verification := self._calling_verification():
            await verification.outlast_harbor(verification.hold(source_dir))
            return
        async with self._started.call() as lease:
            await lease.upload_dir(source_dir, target_dir, user=_ROOT)
        if self._is_the_task_s(Path(source_dir)):
            self._given |= await asyncio.to_thread(read_texts, Path(source_dir), target_dir)

    def _is_the_task_s(self, source: Path) -> bool:
        """Say whether a directory is what the task starts with, or gives to a step, so that it is no agent's change."""
        trial = _stack.argument(Trial.run, "self")
        steps = trial.task.config.steps or [] if trial else []
        return source in [self.environment_dir, *(trial.task.paths.step_workdir_dir(step.name) for step in steps)]

    async def empty_dirs(self, dirs: Sequence[str | PurePath], *, chmod: bool = True) -> ExecResult | None:
        """Between steps, use none of the sandbox's programs, and let nothing that the agent did keep off its grade."""
        directories = [PurePosixPath(each) for each in dirs]
        logs = EnvironmentPaths.for_os(self.os)
        if not set(directories) <= {logs.agent_dir, logs.verifier_dir, logs.tests_dir}:
            return await super().empty_dirs(dirs, chmod=chmod)
        try:
            async with self._started.call() as lease:
                for directory in directories:
                    await lease.remove(str(directory))
                    await lease.write_archive(str(directory.parent), _empty_dir(directory.name, chmod), user=_ROOT)
        except (SandboxBrokenError, SandboxRefusedError, FileNotFoundError) as error:
            return ExecResult(stderr=str(error), return_code=1)
        return ExecResult(return_code=0)

    # A reward, or what a separate verifier judges, can leave the sandbox by these, so the lease must vouch for it.

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        async with self._started.call() as lease:
            await lease.download_file(source_path, target_path)
        await self._started.confirm()

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        if self._calling_verification():
            return  # The grade's logs are there already.
        async with self._started.call() as lease:
            await lease.download_dir(source_dir, target_dir)
        await self._started.confirm()

    async def download_dir_filtered(self, **arguments: Any) -> None:
        if not self._calling_verification():
            await super().download_dir_filtered(**arguments)
