"""Keeps mini-swe-agent's SWE-bench runner from recording an error of Paddock's as an empty patch."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minisweagent.run.benchmarks import swebench
from minisweagent.run.benchmarks.utils.common import ProgressTrackingAgent

from ._errors import PaddockError

# The instances that have no prediction, and why. An exception here would keep its sandbox from being collected.
left_out: dict[str, str] = {}


@contextlib.contextmanager
def _noting(instance_id: str) -> Iterator[None]:
    left_out.pop(instance_id, None)
    try:
        yield
    except PaddockError as error:
        blame = "; this is a fault of the platform" if error.fault == "platform" else ""
        left_out[instance_id] = error.message + blame
        raise


class _Agent(ProgressTrackingAgent):
    def run(self, task: str = "", **kwargs: Any) -> dict[str, Any]:
        with _noting(self.instance_id):
            return super().run(task, **kwargs)


@functools.cache
def guard() -> None:
    """Leave such an instance out of preds.json, so that the runner plays it again the next time."""
    get_environment, record = swebench.get_sb_environment, swebench.update_preds_file

    def get_sb_environment(config: dict[str, Any], instance: dict[str, Any]) -> Any:
        with _noting(instance["instance_id"]):
            return get_environment(config, instance)

    def update_preds_file(output_path: Path, instance_id: str, model_name: str, result: str) -> None:
        if instance_id not in left_out:
            record(output_path, instance_id, model_name, result)

    vars(swebench).update(
        get_sb_environment=get_sb_environment, update_preds_file=update_preds_file, ProgressTrackingAgent=_Agent
    )
