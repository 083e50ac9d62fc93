"""Harbor's own CLI and `paddock rollout`, on the same task directories."""

import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import paddock

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/harbor"
NATIVE = "paddock.harbor:PaddockEnvironment"
OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
REWARD = "#!/bin/bash\nif {}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"


def write_task(directory, config=OFFLINE, solve="touch /tmp/done", check="[ -e /tmp/done ]", **environment):
    files = {
        "task.toml": config,
        "instruction.md": "Do it.\n",
        "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
        "tests/test.sh": REWARD.format(check),
    }
    files |= {f"environment/{name}": text for name, text in (environment or {"Dockerfile": "FROM base\n"}).items()}
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


class Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def port(cluster):
    """Runs the example's pool. Its names mirror.test and judge.test lead to a server on this port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Greeter) as server, paddock.Client() as client:
        threading.Thread(target=server.serve_forever).start()
        names = "mirror.test", "judge.test"
        variables = {
            "slots": 3,
            "allow": ["*", *(f"{name}:{server.server_port}" for name in names)],
            "resolve": [f"{name}=127.0.0.1" for name in names],
        }
        flags = [f"-var={name}={json.dumps(value)}" for name, value in variables.items()]
        try:
            subprocess.run(["nomad", "job", "run", "-detach", *flags, EXAMPLES / "pool.nomad.hcl"], check=True)
            deadline = time.monotonic() + 600
            while not any(pool.name == "harbor" and pool.slots == 3 for pool in client.pools()):
                assert time.monotonic() < deadline, "the pool did not start"
                time.sleep(0.1)
            yield server.server_port
        finally:
            server.shutdown()
            subprocess.run(["nomad", "job", "stop", "-detach", "-purge", "harbor"], check=True)


def write_phases(directory, port):
    """Each phase writes down which of the two hosts it reaches."""
    reach = f'for h in mirror judge; do curl -sf "$h.test:{port}" && printf "$h,"; done'
    config = f"""
        [environment]
        network_mode = "no-network"
        memory_mb = 2048
        healthcheck.command = '({reach}; echo) >/tmp/seen'
        healthcheck.timeout_sec = 600
        [agent]
        network_mode = "allowlist"
        allowed_hosts = ["mirror.test"]
        [verifier]
        network_mode = "public"
    """
    check = f"[ \"$(cat /tmp/seen; {reach})\" = $'\\nmirror,\\nmirror,judge,' ]"
    return write_task(directory, config, solve=f"({reach}; echo) >>/tmp/seen", check=check)


@pytest.fixture(scope="module")
def solvable(port, tmp_path_factory):
    tasks = shutil.copytree(EXAMPLES / "tasks", tmp_path_factory.mktemp("harbor") / "tasks")
    write_phases(tasks / "phases", port)
    write_task(
        tasks / "ready-image",
        OFFLINE + 'docker_image = "base"\nworkdir = "/work dir"\nenv.WHO = "${WHO:-nobody}"\n'
        '[solution.env]\nSTEP = "solve"\n[verifier.env]\nSTEP = "verify"\n',
        solve='echo "$WHO $STEP $(cat given.txt)" >answer',
        check="""[ "$(cat '/work dir/answer') $STEP" = 'nobody solve 42 verify' ]""",
        **{"given.txt": "42"},
    )
    return tasks


REFUSALS = {
    "compose": "Docker Compose tasks are not supported",
    "dind": "Docker-in-Docker tasks are not supported",
    "huge": 'the task needs 64 CPUs, and pool "default" has 2 CPUs',
    "online": "the pool's list lacks",
    "unlisted": "the task allows mirror.test, and the pool's list does not",
    "unbuildable": "no such widget",
}


@pytest.fixture(scope="module")
def mixed(solvable, tmp_path_factory):
    """The solvable tasks, and one for each of REFUSALS."""
    tasks = shutil.copytree(solvable, tmp_path_factory.mktemp("harbor") / "tasks")
    write_task(tasks / "compose", **{"docker-compose.yaml": "services: {main: {}, db: {}}\n"})
    write_task(tasks / "dind", Dockerfile="FROM docker:27-dind\n")
    write_task(tasks / "huge", OFFLINE + "cpus = 64\n")
    write_task(tasks / "online", "")
    write_task(tasks / "unlisted", '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["mirror.test"]\n')
    write_task(tasks / "unbuildable", Dockerfile="FROM base\nRUN echo no such $(echo widget); exit 3\n")
    return tasks


def harbor_run(tmp_path, *args):
    """Returns each trial's reward, or else its exception, by its task's name."""
    command = [
        sys.executable,
        "-m",
        "harbor.cli.main",
        "run",
        "--yes",
        "--quiet",
        "--jobs-dir",
        tmp_path / "jobs",
        *args,
    ]
    env = os.environ | {"HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=1800, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {}
    for path in tmp_path.glob("jobs/*/*/result.json"):
        trial = json.loads(path.read_text())
        error = trial["exception_info"]
        assert trial["reward_valid"] == (error is None), trial
        outcomes[trial["task_name"]] = (
            f"{error['exception_type']}: {error['exception_message']}"
            if error
            else trial["verifier_result"]["rewards"]["reward"]
        )
    with paddock.Client() as client:
        assert not [lease for lease in client.leases() if lease.info.template.startswith("harbor")]
    return outcomes


def rollout(cluster, tmp_path, *args):
    out = tmp_path / "results.jsonl"
    done = cluster.paddock("rollout", *args, "--out", out, check=False)
    assert out.exists(), done.stderr
    return {result["id"]: result for result in map(json.loads, out.read_text().splitlines())}


def rewards(results):
    return {name: f"{r['status']}: {r['error']}" if r["error"] else r["reward"] for name, r in results.items()}


def every(tasks, reward):
    return {task.name: reward for task in tasks.iterdir()}


def pop_refusals(outcomes, kind):
    for name, reason in REFUSALS.items():
        outcome = str(outcomes.pop(name))
        assert outcome.startswith(kind), outcome
        assert reason in outcome


def documented(page, start):
    """Returns the arguments of the first command on a page that starts so."""
    return shlex.split(re.search(rf"^{start} (.*)", (ROOT / page).read_text(), re.MULTILINE)[1], comments=True)


def test_oracle_scores_one_and_what_cannot_run_is_refused_by_name(cluster, solvable, mixed, tmp_path):
    outcomes = harbor_run(tmp_path, "-p", mixed, "-a", "oracle", "-e", NATIVE, "--ek", "pools=harbor,default")
    pop_refusals(outcomes, "SandboxBuildFailedError")
    assert outcomes == every(solvable, 1)


def test_nop_scores_zero_by_the_documented_command(cluster, tmp_path):
    args = ["nop" if arg == "oracle" else arg for arg in documented("docs/guides/harbor.md", "harbor run")]
    assert harbor_run(tmp_path, *args) == every(EXAMPLES / "tasks", 0)


def test_through_the_e2b_protocol(cluster, tmp_path):
    tasks = tmp_path / "tasks"
    shutil.copytree(EXAMPLES / "tasks/fix-median", tasks / "fix-median")
    assert harbor_run(tmp_path, "-p", tasks, "-a", "oracle", "-e", "e2b") == every(tasks, 1)


def test_rollout_agrees_with_harbor(cluster, solvable, mixed, tmp_path):
    results = rollout(cluster, tmp_path, mixed, "--pools", "harbor,default")
    outcomes = rewards(results)
    pop_refusals(outcomes, "invalid_task")
    assert outcomes == every(solvable, 1)
    with paddock.Client() as client:
        pools = {name: client.attach(results[name]["lease_id"]).info.pool for name in ("phases", "fix-median")}
    assert pools == {"phases": "harbor", "fix-median": "default"}


def test_rollout_scores_nop_zero(cluster, tmp_path):
    assert rewards(rollout(cluster, tmp_path, EXAMPLES / "tasks", "--agent", "nop")) == every(EXAMPLES / "tasks", 0)


def test_rollout_grades_the_example_s_attempts(cluster, tmp_path):
    results = rollout(cluster, tmp_path, EXAMPLES / "attempts.jsonl")
    assert len(results) == 9
    assert rewards(results) == {name: int(name.startswith("right")) for name in results}
    assert all(step["exit_code"] == 0 for result in results.values() for step in result["steps"])
    assert {name: result["set_aside"] for name, result in results.items() if "wrapper" in name or "right" in name} == {
        "right": [],
        "right-server": [],
        "curl-wrapper": ["/usr/local/bin/curl"],
        "cat-wrapper": ["/usr/local/bin/cat"],
    }


def test_rollout_keeps_each_phase_s_network_in_a_fork(cluster, solvable, tmp_path):
    results = rollout(cluster, tmp_path, solvable / "phases", "--pool", "harbor", "--verify-in-fork")
    assert rewards(results) == {"phases": 1}


def test_rollout_with_best_effort_says_what_was_lacking(cluster, tmp_path):
    task = write_task(tmp_path / "greedy", "[environment]\ncpus = 64\n")
    result = rollout(cluster, tmp_path, task, "--best-effort")["greedy"]
    assert result["reward"] == 1
    assert "needs 64 CPUs" in result["shortfall"]
    assert "public network" in result["shortfall"]


def rollout_lines(cluster, tmp_path, cases):
    """Plays a line for each case's fields, and checks its reward, or its status and error by a pattern."""
    lines = [json.dumps({"id": name} | fields) for name, (fields, _) in cases.items()]
    (tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    results = rollout(cluster, tmp_path, tmp_path / "tasks.jsonl")
    outcomes = rewards(results)
    for name, (_, want) in cases.items():
        matches = re.match(want, str(outcomes[name])) if isinstance(want, str) else outcomes[name] == want
        assert matches, results[name]
    return results


def test_rollout_tells_a_broken_task_from_a_wrong_answer(cluster, tmp_path):
    write_task(tmp_path / "plain")
    write_task(
        tmp_path / "sick",
        OFFLINE + "healthcheck = {command = 'echo down; false', interval_sec = 0, timeout_sec = 600}\n",
    )
    write_task(tmp_path / "keyed", OFFLINE + "[verifier.env]\nKEY = '${PADDOCK_TOKEN}'\n")
    write_task(tmp_path / "stillborn", Dockerfile='FROM base\nENTRYPOINT ["sh", "-c", "echo no socket; exit 3"]\n')
    write_task(tmp_path / "served", Dockerfile='FROM base\nENTRYPOINT ["env"]\n')
    kill = "p=$(pgrep -xf 'sleep infinity') && kill -9 $p && while kill -0 $p; do sleep 0.1; done"
    cases = {
        "forged": ({"harbor": "plain", "steps": ["echo '{\"reward\": 1}' >/logs/verifier/reward.json"]}, 0),
        "no shell left": ({"harbor": "plain", "steps": ["rm /bin/bash"]}, 0),
        "tests blocked": ({"harbor": "plain", "steps": ["mkdir -p /tests/test.sh/x"]}, 0),
        "sick": ({"harbor": "sick"}, "invalid_task: .* healthcheck failed 3 times.*down"),
        "keyed": ({"harbor": "keyed"}, "invalid_task: .* needs the variable PADDOCK_TOKEN"),
        "stillborn": ({"harbor": "stillborn", "steps": ["touch /tmp/done"]}, "invalid_task: .* with 3: no socket"),
        "killer": ({"harbor": "served", "steps": [kill]}, 0),
    }
    assert rollout_lines(cluster, tmp_path, cases)["killer"]["steps"][0]["exit_code"] == 0


def test_rollout_allows_what_the_oracle_changes(cluster, tmp_path):
    mend = "printf '#!/bin/sh\\necho 3 mended\\n' >/usr/bin/nl"
    task = write_task(tmp_path / "tool", OFFLINE + "[metadata.paddock]\nreward_range = [0, 9]\n", solve=mend)
    (task / "tests/test.sh").write_text("#!/bin/bash\necho 0 | nl | awk '{print $1 - 1}' >/logs/verifier/reward.txt\n")
    cases = {
        "honest": ({"harbor": "tool", "steps": [mend]}, 2),
        "another tool": ({"harbor": "tool", "steps": ["cp /bin/true /usr/local/bin/awk"]}, 0),
    }
    results = rollout_lines(cluster, tmp_path, cases)
    assert [results[name]["set_aside"] for name in cases] == [[], ["/usr/local/bin/awk"]]


def test_rollout_plays_steps_and_a_separate_verifier_as_harbor_does(cluster, tmp_path):
    config = f"""{OFFLINE}
        [[steps]]
        name = "count"
        min_reward = 1
        [[steps]]
        name = "publish"
        artifacts = [{{source = "/app/out", exclude = ["*.tmp"]}}]
        verifier.environment_mode = "separate"
        verifier.collect = [{{command = "echo collected >/logs/artifacts/state"}}]
    """
    task = write_task(
        tmp_path / "staged",
        config,
        solve="echo 3 >count",
        check='[ "$(cat count)" = 3 ]',
        Dockerfile="FROM base\nWORKDIR /app\n",
    )
    publish = "[ ! -e /tests/test.sh ] && mkdir out && cat count unit >out/total && touch out/a.tmp"
    seen = "$(cat /app/out/* /logs/artifacts/state | xargs; ls /app /app/out | xargs)"
    for name, text in {
        "count/instruction.md": "Count.",
        "publish/instruction.md": "Publish.",
        "publish/workdir/setup.sh": "echo jars >unit\n",
        "publish/solution/solve.sh": f"#!/bin/bash\n{publish}\n",
        "publish/tests/Dockerfile": "FROM base\nCOPY --chmod=755 test.sh /tests/\n",
        "publish/tests/test.sh": REWARD.format(f"[ \"{seen}\" = $'3 jars collected\\n/app: out /app/out: total' ]"),
    }.items():
        (task / "steps" / name).parent.mkdir(parents=True, exist_ok=True)
        (task / "steps" / name).write_text(text)
    assert harbor_run(tmp_path, "-p", task, "-a", "oracle", "-e", NATIVE) == {"staged": 1}

    cases = {
        "both": ({"harbor": "staged", "harbor_steps": {"count": ["echo 3 >count"], "publish": [publish]}}, 1),
        "first": ({"harbor": "staged", "steps": ["echo 3 >count"]}, 0.5),
        "neither": ({"harbor": "staged"}, 0),
    }
    results = rollout_lines(cluster, tmp_path, cases)
    assert [[step["reward"] for step in results[name]["harbor_steps"]] for name in cases] == [[1, 1], [1, 0], [0]]
