"""A reward function for verl that waits for sandboxes, and raises where verl's own would score the platform's fault."""

# verl is in the trainer's environment, and ships no types.
# mypy: disable-error-code="import-not-found, import-untyped"

import functools
import threading
from typing import Any
from urllib.parse import quote

from verl.utils.reward_score import sandbox_fusion

from ._call import Call
from ._config import Config, configure
from ._errors import unavailable
from ._sync.http import HTTP

# What verl calls a case for which it got no result. It scores each as a failed test.
_NO_RESULT = ("api_error", "sandbox_error", "internal_error")
_ATTEMPTS = 3


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str | dict[str, Any],
    extra_info: object = None,
    *,
    pool: str | None = None,
    template: str | None = None,
    image: str | None = None,
    timeout: float = 10,
    memory_limit_mb: int = 1024,
    max_concurrent: int = 64,
    continuous: bool = True,
    retry_for: float = 600,
    **_: object,
) -> float:
    """Score code as verl does with SandboxFusion, in the cluster that PADDOCK_ADDR and PADDOCK_TOKEN name.

    docs/guides/integrations.md describes the keyword arguments, which come from verl's `reward_kwargs`.

    Raises:
        PaddockError: If a case got no result. There is then no score.
    """
    config = configure(None, None, retry_for, None)
    nothing = {"language": "python", "code": ""}
    probe = Call("POST", "/run_code", query={"pool": pool, "template": template, "image": image}, body=nothing)
    password = quote(config.token, safe="")
    url = config.addr.replace("://", f"://verl:{password}@", 1) + probe.target
    for _attempt in range(_ATTEMPTS):
        score, cases = sandbox_fusion.compute_score(
            url, _semaphore(max_concurrent), memory_limit_mb, solution_str, ground_truth, continuous, timeout
        )
        lost = [case for case in cases if case.get("status") in _NO_RESULT]
        if not lost:
            return float(score)
        # This waits out an outage. It also raises the cause of a refusal, of which verl keeps only the status.
        _http(config).read(probe)
    why = lost[0]["api_request_error"] or lost[0]["api_response"].get("message", "")
    raise unavailable(f"a case got no result in {_ATTEMPTS} attempts: {why.replace(password, 'TOKEN')}")


@functools.cache
def _semaphore(size: int) -> threading.Semaphore:
    return threading.Semaphore(size)


@functools.cache
def _http(config: Config) -> HTTP:
    http = HTTP(config)
    http.reached = True  # Else a worker whose first call falls in a restart would take it for a wrong address.
    return http
