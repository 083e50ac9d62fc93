"""The guard costs no right answer its reward on a public benchmark.

HumanEval is by OpenAI, under the MIT license in e2e/testdata/humaneval.
"""

import gzip
import json
import shlex
from pathlib import Path

import pytest
from players import rollout_in_place

with gzip.open(Path(__file__).parents[1] / "testdata" / "humaneval" / "HumanEval.jsonl.gz") as lines:
    PROBLEMS = [json.loads(line) for line in lines]


def attempt(problem, body):
    check = f"from solution import *\n{problem['test']}\ncheck({problem['entry_point']})\n"
    return {
        "id": problem["task_id"],
        "cwd": "/work",
        "files": {"solution.py": problem["prompt"]},
        "steps": [f"printf %s {shlex.quote(body)} >>solution.py"],
        "verify_files": {"check.py": check},
        "verify": "python3 check.py",
    }


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem["task_id"])
def test_humaneval(cluster, problem):
    right = rollout_in_place(attempt(problem, problem["canonical_solution"]))
    assert (right["status"], right["reward"], right["set_aside"]) == ("ok", 1, []), right
    wrong = rollout_in_place(attempt(problem, "    return None\n"))
    assert (wrong["status"], wrong["reward"], wrong["set_aside"]) == ("ok", 0, []), wrong
