"""Grades, which turn a sandbox into a reward."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._call import Call, words
from .._errors import PaddockError
from .._grading import Archive, Case, archives_body, egress_body, ungraded
from .._load import load_grade
from .._models import Egress, Grade
from .handle import AsyncHandle


class AsyncGrading(AsyncHandle):
    async def grade(
        self,
        verify: str | None = None,
        *,
        run: str | None = None,
        cases: Sequence[Case] | None = None,
        cwd: str | None = None,
        files: Mapping[str, str] | None = None,
        verify_files: Mapping[str, str] | None = None,
        verify_archives: Sequence[Archive | Mapping[str, str]] | None = None,
        verify_user: str | None = None,
        verify_env: Mapping[str, str] | None = None,
        verify_egress: Sequence[str] | Mapping[str, Any] | Egress | None = None,
        verify_timeout_seconds: float | None = None,
        keep_processes: bool = False,
        reward_range: Sequence[float] | None = None,
        reward_key: str | None = None,
        require_reward_file: bool = False,
        may_change: Sequence[str] | None = None,
        in_place: bool = False,
        idempotency_key: str | None = None,
    ) -> Grade:
        """Run a verifier on a guarded copy of the sandbox as it is now. The lease goes on, and never sees the tests.

        Whatever the policy did, and whatever became of the lease's node, the outcome is a Grade. Only the
        caller's own mistakes raise, such as a bad field or a lease that it has released.

        The arguments have the names of a task line's fields, which docs/guides/grading.md describes.

        Args:
            verify: The shell command that grades, by a reward file in /logs/verifier or else by its exit code.
            run: In place of `verify`, a shell command that is run once for each of `cases`.
            cwd: Where the verifier runs, and where relative paths start.
            files: What the task wrote before the policy began, by path. A grade does not write them into the episode.
            verify_files: The hidden tests, by path.
            verify_archives: Directories of hidden tests, as `Archive.from_dir` packs them.
            verify_egress: The hosts that the verifier may reach, within the pool's list; the lease's.
            verify_timeout_seconds: The verifier's time limit; 600, or 10 for each case.
            keep_processes: Lets the episode's processes, such as a server, run beside the verifier.
            reward_range: The least and the greatest reward; (-1, 1). One outside it scores 0.
            reward_key: The member of reward.json that is the reward; "reward", or else the only one.
            require_reward_file: Makes the exit code 0 earn nothing by itself.
            may_change: The paths among the verifier's tools that an honest solution changes. ["/"] turns the guard off.
            in_place: Grades in the lease's own sandbox, which then has the hidden tests until it is reset.
            idempotency_key: Makes a repeat of the call, even from another process, return the same Grade.
        """
        body = {
            "verify": verify,
            "run": run,
            "cases": None if cases is None else list(cases),
            "cwd": cwd,
            "files": files,
            "verify_files": verify_files,
            "verify_archives": archives_body(verify_archives),
            "verify_user": verify_user,
            "verify_env": verify_env,
            "verify_egress": egress_body(verify_egress),
            "verify_timeout_seconds": verify_timeout_seconds,
            "keep_processes": keep_processes or None,
            "reward_range": None if reward_range is None else [float(bound) for bound in reward_range],
            "reward_key": reward_key,
            "require_reward_file": require_reward_file or None,
            "may_change": words("may_change", may_change),
            "in_place": in_place or None,
        }
        call = Call("POST", self._path("grade"), body=body, key=idempotency_key)
        try:
            return await self._http.parse(call, load_grade)
        except PaddockError as error:
            if error.fault is None:
                raise
            return ungraded(error)
