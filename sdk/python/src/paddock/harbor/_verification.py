"""Turns a run of Harbor's verifier into a grade.

Harbor's verifier removes the reward files, uploads the tests, makes their script executable, runs it, and downloads
/logs/verifier. None of those calls reaches the sandbox, where the agent may have replaced any program and left
processes to watch. The tests are held back, the run of the script becomes a grade, and the grade's reward and logs
are written where Harbor looks for them.
"""

# Harbor ships no types.
# mypy: disable-error-code="import-untyped"

import asyncio
import dataclasses
import gzip
import io
import json
import tarfile
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from harbor.environments.base import SandboxBuildFailedError
from harbor.models.task.task import Task
from harbor.trial.trial import Trial
from harbor.utils.path_filter import filter_paths_by_patterns
from harbor.verifier.verifier import Verifier
from pydantic import BaseModel, ConfigDict, ValidationError

from .. import Archive, Grade, InvalidError, PaddockError, TooLargeError
from . import _oracle
from ._blame import CheckedLease

T = TypeVar("T")

TESTS_DIR, SCRIPT = "/tests", "test.sh"
GRADE_FILE = "paddock-grade.json"
# A member of the rewards of a step whose status is not "ok". Such a step makes its whole trial a 0.
FAILED_KEY = "grade_failed"
# Harbor starts its clock a moment before the verifier's first call.
_CLOCK_SLACK = 1.0
_TEXT_BYTES, _ALL_TEXTS_BYTES = 1 << 20, 8 << 20


class Rules(BaseModel):
    """What task.toml says under [metadata.paddock]."""

    model_config = ConfigDict(extra="forbid")

    may_change: list[str] = []
    reward_range: tuple[float, float] | None = None
    reward_key: str | None = None
    # Only a rollout uses this.
    keep_verifier_effects: bool = False

    @classmethod
    def of(cls, task: Task) -> "Rules":
        try:
            return cls.model_validate(task.config.metadata.get("paddock", {}))
        except ValidationError as error:
            raise SandboxBuildFailedError(f"{task.paths.config_path}: [metadata.paddock]: {error}") from None


class Verification:
    """One run of Harbor's verifier.

    Args:
        trial: None if the caller runs a verifier without one.
        timeout: Harbor's limit for the run, in seconds.
    """

    def __init__(self, verifier: Verifier, trial: Trial | None, timeout: float) -> None:
        self.verifier, self.trial, self._timeout = verifier, trial, timeout
        self._harbor_deadline = time.monotonic() + timeout - _CLOCK_SLACK
        self._tests: list[Archive] = []

    async def outlast_harbor(self, work: Coroutine[Any, Any, T]) -> T:
        """Go on through the one cancellation that Harbor's time limit makes, and no other.

        That limit also counts the baseline, and time that a busy node withheld. The grade's own limit counts neither.
        """
        caller: Any = asyncio.current_task()
        task = asyncio.ensure_future(work)
        while True:
            try:
                return await asyncio.shield(task)
            except asyncio.CancelledError:
                expired = self.trial is not None and time.monotonic() >= self._harbor_deadline
                if not expired or caller.cancelling() != 1 or task.cancelled():
                    task.cancel()
                    raise

    async def hold(self, source: Path | str) -> None:
        """Keep a directory of tests for the grade. Harbor may delete it as soon as this returns."""
        self._tests.append(await asyncio.to_thread(_pack, lambda tar: tar.add(source, ".", filter=_as_test)))

    async def grade(self, checked: CheckedLease, reference: _oracle.Reference, **fields: Any) -> Grade:
        """Grade the sandbox. `fields` are those that only the environment knows, and defaults for the task's."""
        rules, step = Rules.of(self.verifier.task), self.verifier.step_name
        trusted = self.trial is not None and _oracle.is_trusted(self.trial)
        fields |= rules.model_dump(exclude_none=True, include={"reward_range", "reward_key"})
        fields |= {"verify_archives": self._tests or [await _bundled_script(checked)]}
        fields |= {"verify_timeout_seconds": self._timeout, "keep_processes": True, "require_reward_file": True}

        async def once(in_place: bool) -> Grade:
            may_change = ["/"] if trusted else sorted({*rules.may_change, *reference.may_change(step)})
            return await _grade(checked, may_change=may_change, in_place=in_place, **fields)

        if _oracle.learning.get() is None:
            grade = await once(in_place=self.is_last())
            # A tool that the verifier lacks is no fault of a task whose solution provides it.
            if grade.status == "invalid_task" and grade.verify is not None and step in reference.solved:
                return dataclasses.replace(grade, status="ok", reward=0.0, error=None)
            return grade

        grade = await once(in_place=False)
        if reference.add(step, grade.set_aside):
            grade = await once(in_place=False)
        if grade.reward is not None and grade.reward > 0:
            reference.solved.add(step)
        return grade

    def is_last(self) -> bool:
        """Say whether nothing more will run in the sandbox, so that it needs no copy."""
        trial, verifier = self.trial, self.verifier
        if trial is None:
            return False
        separate = verifier.environment is not trial.agent_environment
        return separate or not trial.task.has_steps or trial.task.config.steps[-1].name == verifier.step_name

    def hand_over(self, grade: Grade) -> None:
        """Write what Harbor would have downloaded, with the grade's reward in place of the verifier's files."""
        verifier, paths = self.verifier, self.verifier.trial_paths
        summary = {name: getattr(grade, name) for name in ("status", "reward", "rewards", "error", "set_aside")}
        paths.verifier_dir.mkdir(parents=True, exist_ok=True)
        (paths.verifier_dir / GRADE_FILE).write_text(json.dumps(summary, indent=2))
        if grade.reward is not None:
            # Only a run that counts vouches for the other members of its reward.json.
            failed = {FAILED_KEY: 1.0} if verifier.task.has_steps else {}
            others = grade.rewards if grade.status == "ok" else failed
            paths.reward_json_path.write_text(json.dumps(others | {"reward": grade.reward}))
            paths.reward_text_path.write_text(f"{grade.reward}\n")

        logs, output = dict(grade.logs), paths.test_stdout_path.name
        if grade.verify is not None:
            logs[output] = grade.verify.stdout + grade.verify.stderr + logs.get(output, "")
        reserved = {GRADE_FILE, paths.reward_json_path.name, paths.reward_text_path.name}
        for name in filter_paths_by_patterns(list(logs), include=verifier.include_logs, exclude=verifier.exclude_logs):
            _save_log(paths.verifier_dir, PurePosixPath(name), logs[name], reserved)

        if grade.reward is None:
            raise SandboxBuildFailedError(f"the task is invalid: {grade.error}")


async def _grade(checked: CheckedLease, **fields: Any) -> Grade:
    async with checked.call() as lease:
        try:
            grade = await lease.grade(f"{TESTS_DIR}/{SCRIPT}", **fields)
        except (InvalidError, TooLargeError) as error:
            return Grade(status="invalid_task", error=error.message)  # No part of the request is the agent's.
        except PaddockError as error:
            checked.fail(error.message)
    if grade.status == "platform_fault":
        checked.fail(grade.error or grade.status)
    return grade


async def _bundled_script(checked: CheckedLease) -> Archive:
    """Copy the script from the image of a separate verifier, where it need not be executable."""
    async with checked.call() as lease:
        try:
            text = await lease.read_file(f"{TESTS_DIR}/{SCRIPT}")
        except PaddockError as error:
            if error.fault is not None:
                raise
            raise SandboxBuildFailedError(f"the verifier's image has no usable script: {error.message}") from error
    entry = tarfile.TarInfo(SCRIPT)
    entry.size, entry.mode = len(text), 0o755
    return _pack(lambda tar: tar.addfile(entry, io.BytesIO(text)))


def _pack(fill: Callable[[tarfile.TarFile], None]) -> Archive:
    packed = io.BytesIO()
    compressed = gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0)
    with compressed, tarfile.open(fileobj=compressed, mode="w") as tar:
        fill(tar)
    return Archive(TESTS_DIR, packed.getvalue())


def _as_test(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Give an entry the mode that a rollout gives it, and nothing that differs from one trial to the next."""
    if entry.isdev():
        return None
    executable = entry.isdir() or entry.mode & 0o100 or entry.name == f"./{SCRIPT}"
    mtime = 0 if entry.isdir() else int(entry.mtime)
    return entry.replace(mode=0o755 if executable else 0o644, mtime=mtime, uid=0, gid=0, uname="", gname="", deep=False)


def read_texts(source: Path, target: str) -> dict[str, str]:
    """Return the small text files that a directory gives a sandbox, for a grade's `files`. A rollout takes the same."""
    texts, room = {}, _ALL_TEXTS_BYTES
    for file in sorted(source.rglob("*")):
        if file.is_symlink() or not file.is_file() or file.stat().st_size > min(_TEXT_BYTES, room):
            continue
        name, content = str(PurePosixPath(target, *file.relative_to(source).parts)), file.read_bytes()
        with suppress(UnicodeError):
            if b"\0" not in content + name.encode():
                texts[name] = content.decode()
                room -= len(content)
    return texts


def _save_log(directory: Path, name: PurePosixPath, text: str, reserved: set[str]) -> None:
    """The guest chose the name, so one that leads elsewhere, or that this disk refuses, is left out."""
    plain = all(part != ".." and Path(part).name == part for part in name.parts)
    if not plain or not name.parts or name.parts[0].casefold() in reserved:
        return
    with suppress(OSError, ValueError):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8", errors="replace")
