"""The real mini-swe-agent, with its scripted model, in Paddock's environment."""

import gc
import json
import os
import subprocess
import sys
import uuid

import pydantic
import pytest
import yaml
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output
from sdk_support import disturb, eventually

import paddock
from paddock.mini_swe_agent import DisturbedError, PaddockEnvironment

CLASS = "paddock.mini_swe_agent.PaddockEnvironment"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def script(*commands):
    return [make_output("", [{"command": command}], cost=0) for command in commands]


def agent_in(env, *commands):
    """An agent with the prompts that mini-swe-agent ships."""
    model = DeterministicModel(outputs=script(*commands), cost_per_call=0)
    return DefaultAgent(model, env, **get_config_from_spec("default")["agent"])


@pytest.fixture
def env(cluster, monkeypatch):
    monkeypatch.setenv("FORWARDED", "from the host")
    config = {"template": "base", "cwd": "/work", "user": "nobody", "env": {"A": "1"}, "forward_env": ["FORWARDED"]}
    env = get_environment({"environment_class": CLASS, "timeout": 120, **config})
    yield env
    env.cleanup()


def test_an_episode(env):
    agent = agent_in(env, "echo $A $FORWARDED $PWD $(id -un) > note; echo oops >&2; exit 3", f"{SUBMIT}; cat note")
    assert agent.run("Leave a note") == {"exit_status": "Submitted", "submission": "1 from the host /work nobody\n"}
    assert agent.messages[3]["content"] == "<returncode>3</returncode>\n<output>\noops\n</output>"
    assert env.lease.exec("uname -srvm").stdout.strip() in agent.messages[1]["content"]

    trajectory = json.dumps(agent.serialize())
    assert env.lease.id in trajectory
    assert os.environ["PADDOCK_TOKEN"] not in trajectory
    env.cleanup()
    assert env.lease.refresh().reason == "released"


def test_what_the_agent_gets_wrong_is_an_observation(env):
    assert env.execute({"command": f"{SUBMIT}; false"})["returncode"] == 1
    late = env.execute({"command": "sleep 900"}, timeout=0.1)
    assert (late["returncode"], late["extra"]["exception_type"]) == (-1, "TimeoutExpired")
    for command in "a\0b", "\ud800", "x" * (2 << 20), None:
        assert env.execute({"command": command})["returncode"] == -1
    assert env.execute({"command": "true"}, cwd="/gone")["returncode"] != 0
    env.config.max_output_bytes = 200
    assert "submission is over" in env.execute({"command": f"{SUBMIT}; seq 1000"})["exception_info"]


def test_breaking_the_sandbox_ends_the_episode(env):
    env.config.user = "root"
    outcome = agent_in(env, "kill -9 1; sleep 900", SUBMIT).run("Give up")
    assert outcome == {"exit_status": "SandboxBroken", "submission": ""}


def test_a_fault_of_the_platform_never_reaches_the_agent(env):
    disturb(env.lease)
    with pytest.raises(DisturbedError, match="connection_cut") as raised:
        agent_in(env, SUBMIT).run("Submit")
    assert raised.value.fault == "platform"

    env.lease.reset()
    env.lease.release()
    with pytest.raises(paddock.LeaseEndedError):
        agent_in(env, SUBMIT).run("Submit")


@pytest.mark.parametrize(
    ("config", "error", "says"),
    [
        ({}, paddock.InvalidError, "environment.template"),
        ({"template": "base", "run_args": ["--network=none"]}, pydantic.ValidationError, "run_args"),
        ({"template": "base", "interpreter": ["nosuchshell"]}, paddock.InvalidError, "nosuchshell"),
        ({"template": "base", "user": "nosuchuser"}, paddock.InvalidError, "nosuchuser"),
        ({"template": "base", "timeout": -1}, paddock.InvalidError, "timeout"),
    ],
)
def test_a_bad_configuration_fails_before_the_episode(cluster, config, error, says):
    labels = {"run": uuid.uuid4().hex}
    with pytest.raises(error, match=says):
        PaddockEnvironment(labels=labels, **config)
    assert paddock.Client().leases(labels) == []


def test_an_environment_that_is_dropped_frees_its_slot(cluster):
    lease = PaddockEnvironment(template="base").lease
    gc.collect()
    eventually(lambda: lease.refresh().reason == "released")


def test_the_swebench_runner_leases_each_image_and_records_no_patch_for_a_lost_lease(cluster, tmp_path):
    # The template stands for an image that has been pulled before, so no registry is asked.
    image = f"127.0.0.1:1/instance:{uuid.uuid4().hex}"
    client = paddock.Client()
    client.build_template(f"image:{image}", from_template="base", env={"INSTANCE": "seven"})
    (tmp_path / "data").mkdir()
    instance = {"instance_id": "a__b-7", "problem_statement": "Say which", "image_name": image}
    unlucky = instance | {"instance_id": "unlucky", "image_name": image + "-unlucky"}
    client.build_template(f"image:{image}-unlucky", from_template="base", env={"UNLUCKY": "1"})
    (tmp_path / "data/test.jsonl").write_text(f"{json.dumps(instance)}\n{json.dumps(unlucky)}")
    model = {
        "model_class": "deterministic",
        "model_name": "script",
        "outputs": script(f"[ $UNLUCKY ] && touch /waits && sleep 900; {SUBMIT}; echo $INSTANCE $PWD"),
    }
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": model}))

    arguments = ["--subset=data", "--split=test", "-c", "swebench.yaml", "-c", "model.yaml", "-o", "out"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    command = [sys.executable, "-m", "paddock.mini_swe_agent", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | offline, **pipes) as runner:
        [lease] = eventually(lambda: [each for each in client.leases() if each.info.template.endswith("-unlucky")])
        eventually(lambda: lease.exec("test -e /waits").ok)
        lease.release()
        output, _ = runner.communicate()
    for name in image, image + "-unlucky":
        client.delete_template(f"image:{name}")

    patches = {id: each["model_patch"] for id, each in json.loads((tmp_path / "out/preds.json").read_text()).items()}
    assert patches == {"a__b-7": "seven /testbed\n"}, output
    assert runner.returncode == 1
    assert "unlucky: lease" in output


def test_the_manual_runs(run_snippets):
    assert run_snippets("docs/guides/integrations.md", "mini-swe-agent")["reward"] == 1.0
