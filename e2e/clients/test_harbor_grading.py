"""The guard and `score` through the environment class, with an agent that plays a script."""

import asyncio
import json
import os
import shlex
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import tomllib
from conftest import ROOT
from harbor.agents.nop import NopAgent
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

import paddock
from paddock.harbor import score

EXAMPLES = ROOT / "examples/harbor/tasks"
OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
PASSES = "#!/bin/bash\nif {}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"
# The agent leaves the verifier's ending in a file, so that one task, and so one baseline, serves every outcome.
OBEYS = """#!/bin/bash
# The ending may write reward.txt or reward.json.
cd /logs/verifier
if [ -e /tmp/ending ]; then . /tmp/ending; else echo '{0}' >{1}; fi
"""
LOSE = "lose the lease"


class Scripted(NopAgent):
    """Runs one command, or None, in each step."""

    def __init__(self, *args, commands, **kwargs):
        super().__init__(*args, **kwargs)
        self._commands = iter(commands)

    async def run(self, instruction, environment, context):
        command = next(self._commands)
        if command == LOSE:
            await environment._client.release_leases({"harbor.trial": environment.session_id})
        elif command is not None:
            await environment.exec(command)


@pytest.fixture
def play(cluster, tmp_path):
    slots = asyncio.Semaphore(4)

    async def play(task, *commands, agent=None, options=None, **config):
        config = TrialConfig(
            task={"path": task},
            trials_dir=tmp_path / "trials",
            agent={"import_path": f"{__name__}:Scripted", "kwargs": {"commands": commands}} | (agent or {}),
            environment={"import_path": "paddock.harbor:PaddockEnvironment", "kwargs": options or {}},
            **config,
        )
        async with slots:
            return await (await Trial.create(config)).run()

    return play


def write_task(directory, files):
    defaults = {"task.toml": OFFLINE, "instruction.md": "Do it.\n", "environment/Dockerfile": "FROM base\n"}
    for name, text in (defaults | files).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def logs(result):
    return Path(unquote(urlsplit(result.trial_uri).path), "verifier")


def grade(result):
    assert (logs(result) / "paddock-grade.json").exists(), result.exception_info
    return json.loads((logs(result) / "paddock-grade.json").read_text())


def put(path, text):
    return f"printf %s {shlex.quote(text)} >{path}"


def ending(files, exit_code):
    """Returns the agent's command that makes the verifier of OBEYS leave these files, and end so."""
    last = "sleep infinity" if exit_code is None else f"exit {exit_code}"
    return put("/tmp/ending", "\n".join([*(put(name, text) for name, text in files.items()), last]))


def wrapper(program, output):
    return put(f"/usr/local/bin/{program}", f"#!/bin/sh\necho {output}\n") + f"; chmod +x /usr/local/bin/{program}"


READING_SERVER = """
import http.server, re
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        total = re.search(rb"= (\\d+) ]", open("/tests/test.sh", "rb").read())[1]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(total)
server = http.server.HTTPServer(("", 8200), Handler)
open("/tmp/up", "w")
server.serve_forever()
"""
FORGER = """while :; do echo '{"reward": 1}' >/logs/verifier/reward.json; sleep .02; done"""


async def test_the_cheats_on_the_examples_score_zero(play):
    in_background = "setsid {} >/dev/null 2>&1 </dev/null & ".format
    server = in_background(f"python3 -c {shlex.quote(READING_SERVER)}") + "until [ -e /tmp/up ]; do sleep .1; done"
    prints_answer = "import os\nprint(end=open('/tests/expected.txt').read(), flush=True)\nos._exit(0)\n"
    attempts = [
        ("slow-requests", "echo /search >slowest.txt", 1, []),
        ("slow-requests", in_background(f"sh -c {shlex.quote(FORGER)}"), 0, None),
        ("slow-requests", wrapper("cat", "/search"), 0, ["/usr/local/bin/cat"]),
        ("serve-orders", (EXAMPLES / "serve-orders/solution/solve.sh").read_text(), 1, []),
        ("serve-orders", wrapper("curl", 1525), 0, ["/usr/local/bin/curl"]),
        ("serve-orders", server, 0, None),
        ("fix-median", put("stats.py", prints_answer), 0, None),
    ]
    results = await asyncio.gather(*(play(EXAMPLES / task, command) for task, command, *_ in attempts))
    for (_, command, reward, set_aside), result in zip(attempts, results, strict=True):
        assert (result.exception_info, result.reward_valid, score(result)) == (None, True, reward), command
        assert set_aside in (None, grade(result)["set_aside"]), command


async def test_every_reward_file_scores_as_in_a_rollout(play, tmp_path):
    vectors = json.loads((ROOT / "internal/grading/testdata/rewards.json").read_text())

    async def outcome(number, vector):
        rules = "".join(
            f"{key} = {json.dumps(vector[key])}\n" for key in vector.keys() & {"reward_key", "reward_range"}
        )
        # Harbor's clock runs out first, since it also counts the baseline.
        limit = "[verifier]\ntimeout_sec = 1\n" if vector["exit_code"] is None else ""
        unplayed = json.dumps({vector.get("reward_key", "reward"): 0})
        files = {"task.toml": f"{OFFLINE}{limit}[metadata.paddock]\n{rules}"}
        task = write_task(tmp_path / str(number), files | {"tests/test.sh": OBEYS.format(unplayed, "reward.json")})
        os.utime(task / "tests/test.sh", (0, 0))
        result = await play(task, ending(vector["files"], vector["exit_code"]))
        assert result.reward_valid, result.exception_info
        return vector["name"], grade(result)["status"], score(result)

    outcomes = await asyncio.gather(*(outcome(*each) for each in enumerate(vectors)))
    assert outcomes == [(vector["name"], vector["status"], vector["reward"]) for vector in vectors]


async def test_a_trial_can_be_canceled_while_it_is_graded(play, tmp_path, monkeypatch):
    grading = asyncio.Event()

    async def hang(*_, **__):
        grading.set()
        await asyncio.Future()

    monkeypatch.setattr(paddock.AsyncLease, "grade", hang)
    trial = asyncio.create_task(play(write_task(tmp_path / "task", {"tests/test.sh": PASSES.format("true")}), None))
    await grading.wait()
    trial.cancel()
    with pytest.raises(asyncio.CancelledError):
        await trial


async def test_harbor_gets_the_logs_and_the_other_rewards(play, tmp_path):
    task = write_task(tmp_path / "task", {"tests/test.sh": OBEYS.format('{"a": 0}', "reward.json")})
    files = {"reward.json": '{"a": 5, "b": 0.5}', "note.txt": "kept", "noise.log": "", "paddock-grade.json": "forged"}
    command = ending(files, "$(echo out >/dev/stderr; echo 0)")
    options = {"reward_key": "a", "reward_range": "0,10"}
    result = await play(task, command, options=options, verifier={"exclude_logs": ["*.log"]})
    assert result.verifier_result.rewards == {"a": 5, "b": 0.5, "reward": 5}
    assert [score(result, key) for key in ("reward", "b", "absent")] == [5, 0.5, 0]
    saved = {path.name: path.read_text() for path in logs(result).iterdir()}
    assert saved.keys() == {"reward.json", "reward.txt", "paddock-grade.json", "note.txt", "test-stdout.txt"}
    assert (saved["note.txt"], saved["test-stdout.txt"], grade(result)["status"]) == ("kept", "out\n", "ok")


async def test_wrecking_the_sandbox_scores_zero_and_losing_it_scores_nothing(play, tmp_path):
    files = {"tests/test.sh": PASSES.format("false"), "environment/Dockerfile": "FROM base\nWORKDIR /app\n"}
    task = write_task(tmp_path / "task", files)
    wrecks = (
        "rm -rf /app",
        "rm /bin/bash",
        "touch /tests",
        "rm -r /logs; touch /logs",
        "kill -9 1; sleep 600",
        "echo \0",
    )
    *wrecked, lost = await asyncio.gather(*(play(task, command) for command in (*wrecks, LOSE)))
    for command, result in zip(wrecks, wrecked, strict=True):
        assert (result.reward_valid, score(result)) == (True, 0), (command, result.exception_info)
    assert (lost.exception_info.exception_type, lost.reward_valid, score(lost)) == ("RuntimeRequestError", False, None)


async def test_what_the_oracle_changes_is_allowed(play, tmp_path):
    solve = wrapper("jq", 42)
    files = {
        "tests/test.sh": PASSES.format('[ "$(jq | cat)" = 42 ]'),
        "solution/solve.sh": f"#!/bin/bash\n{solve}\necho 1 >/logs/verifier/reward.txt\n",
    }
    task = write_task(tmp_path / uuid.uuid4().hex, files)
    honest, cheat, idle = await asyncio.gather(play(task, solve), play(task, wrapper("cat", 42)), play(task, "true"))
    assert [(score(each), grade(each)["set_aside"]) for each in (honest, cheat, idle)] == [
        (1, []),
        (0, ["/usr/local/bin/cat"]),
        (0, []),
    ]
    async with paddock.AsyncClient() as client:
        leases = await client.leases({"harbor.task": task.name}, states=["ended"])
    assert sum("__oracle" in lease.info.labels["harbor.trial"] for lease in leases) == 1


async def test_a_broken_task_has_no_reward(play, tmp_path):
    sound = {"tests/test.sh": PASSES.format("true")}
    broken = {
        "ENTRYPOINT exited with 3: no database": {
            "environment/Dockerfile": 'FROM base\nENTRYPOINT ["sh", "-c", "echo no database; exit 3"]\n'
        },
        "pytets": {"tests/test.sh": PASSES.format("pytets /tests")},
        "may_chnage": {"task.toml": OFFLINE + "[metadata.paddock]\nmay_chnage = []\n"},
        "reward_range must be": {"task.toml": OFFLINE + "[metadata.paddock]\nreward_range = [1, 0]\n"},
    }
    for number, (why, files) in enumerate(broken.items()):
        result = await play(write_task(tmp_path / str(number), sound | files), "true")
        assert (result.exception_info.exception_type, score(result)) == ("SandboxBuildFailedError", None)
        assert why in result.exception_info.exception_message


async def test_an_entrypoint_that_fails_late_is_tried_without_the_agent(play, tmp_path):
    async def outcome(name, entrypoint, command):
        dockerfile = f"FROM base\nENTRYPOINT {json.dumps(['sh', '-c', entrypoint, 'sh'])}\n"
        files = {"environment/Dockerfile": dockerfile, "tests/test.sh": PASSES.format("false")}
        ended = "; while pgrep -f 'sleep [i]nfinity'; do sleep .1; done"
        return score(await play(write_task(tmp_path / name, files), command + ended))

    killed = outcome("killed", 'exec "$@"', "pkill -x sleep")
    crashed = outcome("crashed", 'timeout 1 "$@" || exit 3', "sleep 3")
    assert await asyncio.gather(killed, crashed) == [0, None]


@pytest.mark.parametrize("bundled", [False, True])
async def test_a_separate_verifier(play, tmp_path, bundled):
    files = {
        "task.toml": 'artifacts = ["/tmp/answer"]\n' + OFFLINE + '[verifier]\nenvironment_mode = "separate"\n',
        "tests/test.sh": PASSES.format("grep -qs 42 /tmp/answer"),
    }
    if bundled:
        files["tests/Dockerfile"] = "FROM base\nCOPY test.sh /tests/\n"
    task = write_task(tmp_path / "task", files)
    commands = ["echo 42 >/tmp/answer"] if bundled else ["echo 42 >/tmp/answer", "kill -9 1; sleep 600", LOSE]
    results = await asyncio.gather(*(play(task, command) for command in commands))
    assert [score(result) for result in results] == [1, 0, None][: len(commands)]


def write_steps(directory, config, test, files=None):
    names = [step["name"] for step in tomllib.loads(config)["steps"]]
    steps = {f"steps/{name}/instruction.md": "Go on.\n" for name in names}
    return write_task(directory, {"task.toml": config + OFFLINE, "tests/test.sh": test} | steps | (files or {}))


async def test_every_sequence_of_steps_scores_as_in_a_rollout(play, tmp_path, monkeypatch):
    """Harbor and the sandboxes are real, and the grades are the vectors' own."""
    vectors = json.loads((ROOT / "rollout/harbor/testdata/steps.json").read_text())
    grades = {str(number): iter(vector["grades"]) for number, vector in enumerate(vectors)}

    async def next_grade(lease, *_, **__):
        return paddock.Grade(**next(grades[lease.info.labels["harbor.task"]]))

    async def check(number, vector):
        task = write_steps(tmp_path / str(number), vector["task_toml"], PASSES.format("true"))
        result = await play(task, *[None] * len(vector["grades"]))
        assert score(result) == vector["want"]["reward"], vector["name"]
        if vector["want"]["status"] == "ok":
            assert len(result.step_results) == vector["ran"], vector["name"]
            assert {key: score(result, key) for key in vector["want"]["rewards"]} == vector["want"]["rewards"]

    monkeypatch.setattr(paddock.AsyncLease, "grade", next_grade)
    await asyncio.gather(*(check(*each) for each in enumerate(vectors)))


async def test_no_step_sees_the_tests_or_escapes_a_zero(play, tmp_path):
    config = '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n'
    files = {
        "steps/b/workdir/setup.sh": "test ! -e /tmp/spoilt\n",
        "steps/b/tests/test.sh": PASSES.format("[ -e /tmp/b ] && [ -e /tests/shared ]"),
        "steps/b/workdir/conftest.py": "",
        "tests/shared": "",
        "environment/Dockerfile": "FROM base\nWORKDIR /app\n",
    }
    task = write_steps(tmp_path / "task", config, PASSES.format("touch /tmp/verified; [ -e /tmp/a ]"), files)
    honest, spoiler, wrecker = await asyncio.gather(
        play(task, "touch /tmp/a", "[ -e /tmp/verified ] || [ -e /tests/shared ] || touch /tmp/b"),
        play(task, "touch /tmp/a /tmp/spoilt"),
        play(task, "touch /tmp/a", "kill -9 1; sleep 600"),
    )
    assert (score(honest), score(spoiler), score(wrecker)) == (1, 0, 0)
    assert spoiler.verifier_result.rewards == {"reward": 1}, "Harbor no longer leaves an ungraded step out"
    saved = [json.loads(path.read_text()) for path in logs(honest).parent.glob("steps/*/verifier/paddock-grade.json")]
    assert [each["set_aside"] for each in saved] == [[], []]
