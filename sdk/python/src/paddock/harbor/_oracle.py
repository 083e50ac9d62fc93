"""Learns what a task's reference solution changes among the verifier's tools, so that an agent may change that too."""

# Harbor ships no types.
# mypy: disable-error-code="import-untyped"

import asyncio
import tempfile
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from harbor.agents.nop import NopAgent
from harbor.agents.oracle import OracleAgent
from harbor.environments.base import SandboxBuildFailedError
from harbor.models.trial.config import AgentConfig, TaskConfig
from harbor.trial.trial import Trial

from ._blame import RuntimeRequestError

# No solution makes it right for an agent to write the reward or the tests.
_NEVER_ALLOWED = {PurePosixPath("/logs"), PurePosixPath("/tests")}


@dataclass
class Reference:
    """What the oracle did in a task. Steps go by their names, and the only step of a plain task by None."""

    # For each step that it was graded in, the verifier's tools that it had changed by then.
    changed: dict[str | None, set[str]] = field(default_factory=dict)
    solved: set[str | None] = field(default_factory=set)

    def add(self, step: str | None, set_aside: list[str]) -> bool:
        """Note the changes of a step, and say whether any is new.

        An entry of may_change covers all that lies under it, so a directory above another change is left out.
        """
        paths = set(map(PurePosixPath, set_aside))
        parents = {parent for path in paths | _NEVER_ALLOWED for parent in path.parents}
        allowed = {str(path) for path in paths - parents if not any(map(path.is_relative_to, _NEVER_ALLOWED))}
        earlier = set().union(*self.changed.values())
        self.changed[step] = earlier | allowed
        return not allowed <= earlier

    def may_change(self, step: str | None) -> set[str]:
        """A step that the oracle has not reached gets all that it changed before."""
        return self.changed[step] if step in self.changed else set().union(*self.changed.values())


# Set while the oracle is played here. Its grades fill the Reference in.
learning: ContextVar[Reference | None] = ContextVar("learning", default=None)

# By the task's checksum and its template's digest. These are the futures of threads, since a trainer may have many
# event loops. One that gives None stands for a play that failed, and has been removed.
_references: dict[tuple[str, str], Future[Reference | None]] = {}


def is_trusted(trial: Trial) -> bool:
    """Say whether the trial's agent is the task's own solution, and is not being played to learn from it."""
    return type(trial.agent) is OracleAgent and trial.user_agent is None and learning.get() is None


def is_needed(trial: Trial) -> bool:
    """Say whether the task has a solution, and the trial an agent whose changes will be judged."""
    paths, steps = trial.task.paths, trial.task.config.steps or []
    solutions = [paths.solution_dir, *(paths.step_solution_dir(step.name) for step in steps)]
    judged = not (trial.config.verifier.disable or trial.config.verifier.import_path or trial.config.install_only)
    acts = type(trial.agent) not in (OracleAgent, NopAgent) or trial.user_agent is not None
    return judged and acts and any((solution / "solve.sh").exists() for solution in solutions)


def known(trial: Trial, template: str) -> Reference | None:
    """Return the task's Reference if this process has it already."""
    future = _references.get((trial.result.task_checksum, template))
    return future.result() if future is not None and future.done() else None


async def learn(trial: Trial, template: str) -> Reference:
    """Play the oracle, unless another trial of the task does. The play takes a slot, so the caller must hold none."""
    key = trial.result.task_checksum, template
    reference = None
    while reference is None:
        mine: Future[Reference | None] = Future()
        mine.set_running_or_notify_cancel()  # A trial that stops waiting must not cancel it for the others.
        first = _references.setdefault(key, mine)
        if first is not mine:
            reference = await asyncio.wrap_future(first)
            continue
        try:
            reference = await _play(trial)
        except BaseException:
            del _references[key]
            raise
        finally:
            mine.set_result(reference)
    return reference


async def _play(trial: Trial) -> Reference:
    """Have Harbor run the oracle's trial, so that its steps, users and networks are just those of a real one."""
    reference = Reference()
    token = learning.set(reference)
    try:
        with tempfile.TemporaryDirectory(prefix="paddock-oracle-") as directory:
            changes = {
                "task": TaskConfig(path=trial.task.task_dir),
                "trials_dir": Path(directory),
                "trial_name": f"{trial.config.trial_name}__oracle",
                "agent": AgentConfig(
                    name=OracleAgent.name(), extra_allowed_hosts=trial.config.agent.extra_allowed_hosts
                ),
                "user_agent": None,
                "environment": trial.config.environment.model_copy(update={"force_build": False}),
                "override_error_policy": {},
            }
            played = await Trial.create(trial.config.model_copy(update=changes))
            result = await played.run()
    finally:
        learning.reset(token)
    failures = result.recorded_exceptions()
    why = "; ".join(f"{each.exception_type}: {each.exception_message}" for each in failures)
    last_step = result.step_results[-1].step_name if result.step_results else None
    # With only a part of the oracle's changes allowed, honest work could score 0 for as long as this process lives.
    if last_step not in reference.changed:
        refused = any(each.exception_type == SandboxBuildFailedError.__name__ for each in failures)
        kind = SandboxBuildFailedError if refused else RuntimeRequestError
        raise kind(f"the task's oracle could not be graded: {why}")
    if reference.solved != reference.changed.keys():
        trial.logger.warning("The oracle of %s earns no reward. %s", trial.task.name, why)
    return reference
