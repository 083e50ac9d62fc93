"""Reads what a trajectory's records say about their episode."""

from collections.abc import Iterable, Mapping
from typing import Any


def recorded_reward(records: Iterable[Mapping[str, Any]]) -> float | None:
    """Return the reward in a lease's trajectory, as the dashboard shows it, or None if there is none.

    An annotation is the trainer's last word. Without one, the latest grade counts, even if it has no reward.
    """
    annotated = graded = None
    for record in records:
        if record["kind"] == "annotation":
            annotated = record["annotation"].get("reward", annotated)
        elif record["kind"] == "grade" and "grade" in record:
            graded = record["grade"]["reward"]
    reward = graded if annotated is None else annotated
    return None if reward is None else float(reward)
