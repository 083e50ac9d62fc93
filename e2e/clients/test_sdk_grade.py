"""`lease.grade` in both clients. e2e/grading has the corpus of cheats."""

import asyncio
import os
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sdk_support import FLAVOURS, Wire, disturb, eventually, open_client

import paddock

# Most tests share this task, since each task costs a baseline.
TASK = {"cwd": "/tmp", "verify_files": {"/tests/want": "42\n"}, "verify": "cmp answer /tests/want"}


@pytest.fixture(scope="module", params=FLAVOURS)
def client(request, cluster):
    with open_client(request.param) as client:
        yield client


@pytest.fixture(scope="module")
def lease(client):
    with client.lease() as lease:
        yield lease


def test_a_grade_is_typed_and_leaves_the_lease_alone(lease, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/reward").write_bytes(b'{"score": 7, "style": 0.5}')
    script = tmp_path / "run"
    script.write_text('#!/bin/sh\necho "$WHO"; echo noted >/logs/verifier/note; cp /tests/deep/reward $OUT\n')
    script.chmod(0o755)
    tests = paddock.Archive.from_dir(tmp_path, "/tests")
    assert tests == paddock.Archive.from_dir(tmp_path, "/tests")
    for file in script, tmp_path / "deep/reward", tmp_path / "deep":
        os.utime(file, (0, 0))  # So that both clients have one task.
    grade = lease.grade(
        "/tests/run",
        verify_archives=[paddock.Archive.from_dir(tmp_path, "/tests")],
        verify_env={"WHO": "verifier", "OUT": "/logs/verifier/reward.json"},
        verify_egress=[],
        reward_key="score",
        reward_range=(0, 10),
    )
    assert (grade.status, grade.error, grade.set_aside) == ("ok", None, [])
    assert repr((grade.reward, grade.rewards)) == "(7.0, {'score': 7.0, 'style': 0.5})"
    assert (grade.verify.stdout, grade.verify.ok, grade.logs["note"]) == ("verifier\n", True, "noted\n")
    assert pickle.loads(pickle.dumps(grade)) == grade
    assert not lease.exec("ls /tests").ok

    assert paddock.recorded_reward(lease.trajectory()) == 7
    lease.annotate(0)
    lease.annotate(labels={"checked": "yes"})
    assert paddock.recorded_reward(lease.trajectory()) == 0


def test_cases(lease):
    cases = [{"stdin": "b\na\n", "stdout": "a\nb"}, paddock.Case(stdout="missing", timeout_seconds=600)]
    grade = lease.grade(run="sort", cases=cases, verify_egress={"allow": []})
    assert (grade.status, grade.reward, grade.verify) == ("ok", 0, None)
    assert [(case.passed, case.exit_code, case.stdout) for case in grade.cases] == [(True, 0, "a\nb\n"), (False, 0, "")]


def test_the_caller_s_mistakes_raise(lease):
    with pytest.raises(paddock.InvalidError, match="give verify"):
        lease.grade()
    with pytest.raises(paddock.ForbiddenError):
        lease.grade("true", verify_egress=["mirror.test"])
    with pytest.raises(TypeError, match="may_change must be a list"):
        lease.grade("true", may_change="/")
    with pytest.raises(TypeError, match="from_dir"):
        lease.grade("true", verify_archives="tests")


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_retry_joins_the_first_grade(cluster, flavour):
    with Wire(cluster.addr) as wire, open_client(flavour, wire.addr) as client, client.lease(ttl=86400) as lease:
        key = uuid.uuid4().hex
        wire.cut()
        first = lease.grade(**TASK, idempotency_key=key)
        lease.write_file("/tmp/answer", "42\n")
        assert (wire.cuts, first.reward) == (1, 0)
        assert lease.grade(**TASK, idempotency_key=key) == first
        wire.cut()
        assert lease.grade(**TASK).reward == 1
        assert [record["kind"] for record in lease.trajectory()].count("grade") == 2


def test_a_lease_that_nobody_renews_outlasts_its_grade(cluster):
    with paddock.Client() as client, client.lease() as lease:
        lease.write_file("/tmp/seconds", "3")
        lease.renew(ttl=2)
        lease.detach()
        assert lease.grade("sleep $(cat /tmp/seconds)").reward == 1
        lease.release()


def test_whatever_the_policy_sends_is_a_failed_step_and_then_a_grade(client):
    with client.lease() as lease:
        for command in "", "echo \0", "echo \ud800", "#" * (1 << 20 | 1), "#" * (40 << 20), "kill -9 1; sleep 600":
            with pytest.raises(paddock.PaddockError) as raised:
                lease.exec(command)
            assert raised.value.fault != "platform"
        held = lease.grade(**TASK)
    for grade in held, lease.grade(**TASK):
        assert (grade.status, grade.reward) == ("sandbox_broken", 0)
        assert grade.error


def test_a_fault_of_the_platform_has_no_reward(cluster, monkeypatch):
    with paddock.Client(retry_for=0) as client, client.lease() as lease:
        disturb(lease)
        disturbed = lease.grade(**TASK)

        def drop(*_):
            raise httpx.ReadError("dropped")

        with monkeypatch.context() as patch:
            patch.setattr(httpx.HTTPTransport, "handle_request", drop)
            unreachable = lease.grade(**TASK)
    for grade in disturbed, unreachable, lease.grade(**TASK):
        assert (grade.status, grade.reward) == ("platform_fault", None)
        assert grade.error


def test_a_group_of_eight_is_graded_on_full_slots(cluster):
    def default_pool():
        return next(pool for pool in client.pools() if pool.name == "default")

    async def grade_with_asyncio(leases):
        async with paddock.AsyncClient() as other:
            handles = [await other.attach(lease.id) for lease in leases]
            return await asyncio.gather(*(handle.grade(**TASK) for handle in handles))

    with paddock.Client() as client, client.group(8) as group, ThreadPoolExecutor(8) as threads:
        pool = default_pool()
        with client.group(pool.slots - pool.leased):
            eventually(lambda: default_pool().leased == pool.slots)
            for number, lease in enumerate(group):
                lease.write_file("/tmp/answer", f"{41 + number % 2}\n")
            blocking = list(threads.map(lambda lease: lease.grade(**TASK), group))
            for grades in blocking, asyncio.run(grade_with_asyncio(group)):
                assert [(grade.status, grade.reward) for grade in grades] == 4 * [("ok", 0), ("ok", 1)]
