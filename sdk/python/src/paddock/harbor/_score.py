"""Turns a trial's result into a number that a trainer can use.

A rollout gives the same number. The tests of both read internal/grading/testdata/rewards.json and
rollout/harbor/testdata/steps.json.
"""

# Harbor ships no types.
# mypy: disable-error-code="import-untyped"

from harbor.models.trial.result import ExceptionInfo, StepResult, TrialResult

from ._blame import RuntimeRequestError, SandboxBrokenError, SandboxRefusedError
from ._verification import FAILED_KEY

_ALWAYS_THE_AGENT_S = (
    SandboxBrokenError.__name__,
    "RewardFileNotFoundError",
    "RewardFileEmptyError",
    "VerifierOutputParseError",
    "VerifierTimeoutError",
)
# What a call raises in a sound sandbox, and what Harbor makes of a failed setup.sh or health check.
_SETUP_FAILURES = (SandboxRefusedError.__name__, "FileNotFoundError", "RuntimeError", "HealthcheckError")
_WRAPPERS = ("AddTestsDirError", "DownloadVerifierDirError")


def score(result: TrialResult, key: str = "reward") -> float | None:
    """Return a trial's reward; 0 if its agent left the sandbox unfit to grade; and None if it must be left out.

    Harbor gives no reward in either of those cases, and leaves a step that it could not grade out of the mean.
    An agent could otherwise escape a 0 by wrecking its sandbox.

    Args:
        key: A member of reward.json. As in Harbor's metrics, one that a trial lacks counts as 0.
    """
    for number, step in enumerate(result.step_results or [result]):
        failure = step.exception_info
        if step.verifier_result is None:
            failure = failure or result.exception_info
            return 0.0 if failure and _blames_agent(failure, step, is_first=number == 0) else None
        if failure is not None and not failure.policy.has_valid_reward:
            return None
        if FAILED_KEY in (step.verifier_result.rewards or {}):
            return 0.0
    if result.verifier_result is None:
        return None
    rewards = result.verifier_result.rewards or {}
    if key == "reward" and len(rewards) == 1:
        [key] = rewards
    return float(rewards.get(key, 0))


def _blames_agent(failure: ExceptionInfo, step: TrialResult | StepResult, is_first: bool) -> bool:
    """Say whether the agent is the reason that a step has no reward."""
    kind: str = failure.exception_type
    if step.agent_execution is None:
        return not is_first and kind in _ALWAYS_THE_AGENT_S + _SETUP_FAILURES
    if kind in _ALWAYS_THE_AGENT_S:
        return True
    # Harbor keeps only the first exception. If that is the agent's own, it does not say why grading failed.
    if step.verifier is None or failure.occurred_at < step.verifier.started_at:
        return False
    if kind in _WRAPPERS:
        # Only the text of the traceback keeps what Harbor has wrapped. With no error of Paddock's, the host failed.
        lines = failure.exception_traceback.splitlines()
        causes = [line.partition(":")[0] for line in lines if line.startswith("paddock.")]
        return bool(causes) and not any(cause.endswith(RuntimeRequestError.__name__) for cause in causes)
    unremovable: bool = failure.exception_message.startswith("Failed to remove verifier reward files")
    return unremovable or kind == SandboxRefusedError.__name__
