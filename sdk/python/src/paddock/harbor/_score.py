"""Turns a trial's result into a number that a trainer can use."""

# Harbor ships no types.
# mypy: disable-error-code="import-untyped"

from harbor.models.trial.result import TrialResult

from ._blame import RuntimeRequestError

_NO_VERDICT = ("SandboxBrokenError", "RewardFileNotFoundError", "RewardFileEmptyError", "VerifierOutputParseError")
_WRAPPERS = ("AddTestsDirError", "DownloadVerifierDirError")


def score(result: TrialResult, key: str = "reward") -> float | None:
    """Return a trial's reward; 0 if its agent left the sandbox unfit to grade; and None if it must be left out.

    Harbor gives no reward in either of those cases, so an agent could otherwise escape a 0 by wrecking its sandbox.
    """
    if result.reward_valid:
        return float(result.verifier_result.rewards[key])
    failure = result.exception_info
    if failure is None or result.agent_execution is None:
        return None
    # Only the text of the traceback keeps what Harbor has wrapped.
    causes = [
        line.partition(":")[0] for line in failure.exception_traceback.splitlines() if line.startswith("paddock.")
    ]
    if any(cause.endswith(RuntimeRequestError.__name__) for cause in causes):
        return None
    wrecked = (
        failure.exception_type in _NO_VERDICT
        or (failure.exception_type in _WRAPPERS and causes)  # With no Paddock error as its cause, the host failed.
        or failure.exception_message.startswith("Failed to remove verifier reward files")
    )
    return 0.0 if wrecked else None
