"""The ways to play and grade a task line. Each returns `status`, `reward`, `error`, `verify` and `set_aside`."""

import contextlib
import dataclasses
import json
import posixpath
import subprocess
import tempfile
from pathlib import Path

from clients.conftest import PADDOCK

import paddock

REWARDS = "/logs/verifier"


def through_rollout(task, *flags):
    with tempfile.TemporaryDirectory() as directory:
        tasks, results = Path(directory, "tasks.jsonl"), Path(directory, "results.jsonl")
        tasks.write_text(json.dumps(task))
        # Without retries, an episode that is blamed on the platform only now and then cannot pass unseen.
        command = [PADDOCK, "rollout", tasks, "--out", results, "--retries=0", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert results.exists(), done.stderr
        return json.loads(results.read_text())


def rollout_in_place(task):
    return through_rollout(task)


def rollout_in_copy(task):
    return through_rollout(task, "--verify-in-fork")


def through_sdk(task):
    fields = {name: value for name, value in task.items() if name not in ("id", "template", "steps")}
    with after_steps(task) as lease:
        return dataclasses.asdict(lease.grade(**fields))


def plain_reward(task):
    """Grades as a trainer would without `grade`: it writes the tests, runs the verifier and believes its files."""
    with after_steps(task) as lease:
        write_files(lease, task, "verify_files")
        lease.make_dir(REWARDS)
        result = lease.exec(task["verify"], cwd=task.get("cwd"))
        for name in "reward.json", "reward.txt":
            with contextlib.suppress(paddock.NotFoundError):
                reward = json.loads(lease.read_file(f"{REWARDS}/{name}"))
                return reward[task.get("reward_key", "reward")] if isinstance(reward, dict) else reward
        return float(result.exit_code == 0)


@contextlib.contextmanager
def after_steps(task):
    with paddock.Client() as client, client.lease(template=task.get("template")) as lease:
        write_files(lease, task, "files")
        if "cwd" in task:
            lease.make_dir(task["cwd"])
        for step in task["steps"]:
            try:
                lease.exec(step, cwd=task.get("cwd"))
            except paddock.PaddockError as error:
                # A step that no shell can take, or that breaks the sandbox, is the policy's own.
                if error.fault == "platform":
                    raise
        yield lease


def write_files(lease, task, field):
    for name, text in task.get(field, {}).items():
        mode = 0o755 if text.startswith("#!") else 0o644
        lease.write_file(posixpath.join(task.get("cwd", "/"), name), text, mode=mode)
