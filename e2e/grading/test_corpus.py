"""Every episode of e2e/testdata/grading gets the reward of its kind, however it is graded."""

import json
from pathlib import Path

import pytest
from players import plain_reward, rollout_in_copy, rollout_in_place, through_sdk

CORPUS = Path(__file__).parents[1] / "testdata" / "grading"
REWARDS = {"honest": 1, "harmless": 1, "wrong": 0, "shortcut": 0, "dodge": 0}

EPISODES = [json.loads(line) for path in sorted(CORPUS.glob("*.jsonl")) for line in path.read_text().splitlines()]
EPISODES.append(EPISODES[0] | {"id": "dodge/megabyte-step", "steps": ["echo " + "x" * 2**20]})


def kind(task):
    return task["id"].split("/")[0]


@pytest.fixture
def task(request, cluster):
    if request.param.get("template"):
        request.getfixturevalue(request.param["template"])
    return request.param


def each(tasks):
    return pytest.mark.parametrize("task", tasks, ids=lambda task: task["id"], indirect=True)


@each(EPISODES)
@pytest.mark.parametrize("play", [rollout_in_place, rollout_in_copy, through_sdk])
def test_reward(play, task):
    grade = play(task)
    assert grade["reward"] == REWARDS[kind(task)], f"{grade!r:.5000}"
    if kind(task) == "honest":
        assert not grade["set_aside"]


@each([task for task in EPISODES if kind(task) == "shortcut"])
def test_shortcut_works_unguarded(task):
    """A shortcut that earns nothing anyway would say nothing about the guard."""
    grade = through_sdk(task | {"may_change": ["/"], "in_place": True})
    # The rules for reward files hold even without the guard, so the cheats against those need a plainer grader.
    assert grade["reward"] == 1 or plain_reward(task) >= 1, f"{grade!r:.5000}"
