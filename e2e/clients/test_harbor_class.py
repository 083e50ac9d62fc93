"""The environment class, called as Harbor's agents call it."""

import asyncio
import itertools

import pytest
from conftest import ROOT
from harbor.models.task.config import EnvironmentConfig, NetworkMode, NetworkPolicy
from harbor.models.task.task import Task
from harbor.models.trial.error_policy import policy_for
from harbor.models.trial.paths import TrialPaths
from harbor.verifier.verifier import Verifier
from sdk_support import disturb

import paddock
from paddock.harbor import PaddockEnvironment, RuntimeRequestError, SandboxBrokenError, _demands


@pytest.fixture
async def start(cluster, tmp_path):
    started = []

    async def start(force_build=False, network="no-network", options=None, **config):
        environment = PaddockEnvironment(
            environment_dir=tmp_path / "environment",
            environment_name="task",
            session_id=tmp_path.name,
            trial_paths=TrialPaths(trial_dir=tmp_path / "trial"),
            task_env_config=EnvironmentConfig(docker_image="base", **config),
            network_policy=NetworkPolicy(network_mode=network),
            **options or {},
        )
        started.append(environment)
        await environment.start(force_build)
        return environment

    yield start
    for environment in started:
        await environment.stop(delete=True)
    async with paddock.AsyncClient() as client:
        assert not await client.leases({"harbor.trial": tmp_path.name})


async def test_commands(start):
    environment = await start(workdir="/new", env={"A": "task", "B": "task"})
    result = await environment.exec('echo "$A $B $PWD $(id -u)"; echo oops >&2; exit 3', env={"B": "call"})
    assert (result.stdout, result.stderr, result.return_code) == ("task call /new 0\n", "oops\n", 3)

    heard = []

    async def hear(text, stream):
        heard.append((stream, text))

    with environment.with_default_user(65534), environment.scoped_output_callback(hear):
        await environment.exec("touch /logs/agent/x && id -un; pwd", cwd="/tmp")
    assert heard == [("stdout", "nobody\n/tmp\n")]

    assert len((await environment.exec("head -c 3000000 /dev/zero")).stdout) == 3000000
    assert (await environment.exec("")).return_code == 0
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        await environment.exec("sleep infinity", timeout_sec=1)

    # So Harbor ends an agent whose time is up, and then grades what it left.
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(environment.exec("sleep infinity"), 0.2)
    assert (await environment.exec("true")).return_code == 0


async def test_files(start, tmp_path):
    environment = await start()
    (tmp_path / "up/deep").mkdir(parents=True)
    script = tmp_path / "up/deep/it's a script"
    script.write_bytes(b"#!/bin/sh\necho ran\n#\xff")
    script.chmod(0o755)
    await environment.upload_dir(tmp_path / "up", "/in")
    await environment.upload_file(script, "/in/new/copy")
    assert (await environment.exec("/in/new/copy; ln -s /etc/passwd /in/out")).stdout == "ran\n"

    await environment.download_dir("/in", tmp_path / "down")
    assert sorted(path.name for path in (tmp_path / "down").rglob("*")) == ["copy", "deep", "it's a script", "new"]
    await environment.download_file("/in/deep/it's a script", tmp_path / "one")
    assert (tmp_path / "one").read_bytes() == script.read_bytes()

    # By the SDK's name for this error, Harbor would leave the trial ungraded.
    with pytest.raises(FileNotFoundError) as missing:
        await environment.download_file("/absent", tmp_path / "absent")
    assert policy_for(missing.typename).has_valid_reward


async def test_force_build_takes_the_dockerfile_over_the_image(start, tmp_path):
    (tmp_path / "environment").mkdir()
    (tmp_path / "environment/Dockerfile").write_text('FROM base\nSHELL ["sh", "-c"]\nENV BUILT=yes\n')
    for force, built in (False, ""), (True, "yes"):
        environment = await start(force_build=force)
        assert (await environment.exec('[[ $BASH ]] && printf "$BUILT"')).stdout == built


async def test_best_effort_warns_of_what_is_lacking(start, caplog):
    await start(network="public", memory_mb=1 << 20, options={"best_effort": True})
    assert "needs 1048576 MB of memory" in caplog.text
    assert "public network" in caplog.text


async def test_a_lost_lease_is_never_a_reward(start, tmp_path):
    environment = await start()
    async with paddock.AsyncClient() as client:
        await client.release_leases({"harbor.trial": tmp_path.name})
    for call in environment.exec("true"), environment.download_dir("/logs/verifier", tmp_path / "logs"):
        with pytest.raises(RuntimeRequestError, match="ended") as lost:
            await call
        policy = policy_for(lost.typename)
        assert (policy.has_valid_reward, policy.should_grade, policy.should_retry) == (False, False, True)


async def test_a_disturbance_between_commands_is_never_a_reward(start, tmp_path):
    environment = await start()
    with paddock.Client() as client:
        disturb(*client.leases({"harbor.trial": tmp_path.name}))
    for call in environment.download_dir("/logs/verifier", tmp_path / "logs"), environment.exec("true"):
        with pytest.raises(RuntimeRequestError, match="connection_cut"):
            await call


async def test_only_the_verifier_s_own_command_is_a_grade(start, tmp_path):
    environment = await start()
    imitation = await environment.exec("(/tests/test.sh) > /logs/verifier/test-stdout.txt 2>&1")
    assert imitation.return_code == 127
    paths = TrialPaths(trial_dir=tmp_path / "trial")
    paths.mkdir()
    verifier = Verifier(Task(ROOT / "examples/harbor/tasks/slow-requests"), paths, environment)
    assert (await verifier.verify()).rewards == {"reward": 0}
    assert (await environment.exec("ls /tests")).return_code != 0
    with paddock.Client() as client:
        [lease] = client.leases({"harbor.trial": tmp_path.name})
        assert [record["kind"] for record in lease.trajectory()].count("grade") == 1


async def test_an_agent_that_breaks_its_sandbox_is_to_blame(start):
    environment = await start()
    with pytest.raises(SandboxBrokenError, match="guest_died"):
        await environment.exec("kill -KILL 1; sleep infinity", timeout_sec=300)


def test_options_and_the_token_are_checked_before_a_job_starts(cluster, monkeypatch):
    PaddockEnvironment.preflight({"pools": "small, large"})
    with pytest.raises(ValueError, match="Unknown option 'pool'"):
        PaddockEnvironment.preflight({"pool": "small"})
    monkeypatch.setenv("PADDOCK_TOKEN", "pdk_" + "0" * 40)
    with pytest.raises(SystemExit, match="token"):
        PaddockEnvironment.preflight()


def test_a_phase_gets_what_both_it_and_the_pool_allow():
    patterns = "a.org", "b.a.org", "*.a.org", "*.b.a.org", "*.org"
    entries = [name + port for name in (*patterns, "*") for port in ("", ":22")] + ["10.0.0.0/8", "[::1]:22"]

    def allows(pattern, name):
        return pattern in (name, "*") or (pattern[0] == "*" and name.endswith(pattern[1:]))

    def reach(listed):
        parts = [entry.partition(":") for entry in listed]
        names = "a.org", "xa.org", "b.a.org", "x.a.org", "x.b.a.org", "x.org", "x.com"
        return {(name, port) for name in names for pattern, _, port in parts if allows(pattern, name)}

    for host, pool in itertools.product(patterns, itertools.combinations(entries, 2)):
        policy = NetworkPolicy(network_mode=NetworkMode.ALLOWLIST, allowed_hosts=[host])
        granted, shortfall = _demands.within(policy, pool)
        assert reach(granted) == {(name, port) for name, port in reach(pool) if allows(host, name)}
        assert (shortfall is None) == ({name for name, _ in reach(granted)} == {name for name, _ in reach([host])})


def test_the_documented_snippet(run_snippets):
    assert run_snippets("docs/guides/harbor.md")["reward"] == 1
