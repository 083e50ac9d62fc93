"""A fault of the platform under E2B's SDK, which has no place for a mark."""

import pytest
from e2b import Sandbox
from e2b.exceptions import SandboxException
from e2b_support import out
from sdk_support import connected, disturb

import paddock


@pytest.fixture
def sandbox(cluster):
    with Sandbox.create(timeout=3600) as made:
        yield made


@pytest.fixture
def lease(sandbox):
    with paddock.Client() as client:
        yield client.attach(sandbox.sandbox_id)


@pytest.mark.parametrize(
    "call", [lambda sandbox: out(sandbox, "touch ran"), lambda sandbox: sandbox.files.read("/etc/passwd")]
)
def test_a_fault_between_calls_refuses_the_next_one(sandbox, lease, call):
    for _ in range(2):  # The second fault adds no code to the lease's list.
        disturb(lease)
        with pytest.raises(SandboxException, match=r"fault of the platform.*connection_cut"):
            call(sandbox)
        assert not sandbox.files.exists("ran")
        call(sandbox)
        assert out(sandbox, "rm -f ran; echo usable") == "usable"
    sandbox.pause()
    sandbox.connect()
    [forked] = sandbox.fork(timeout=600)
    with forked:
        call(forked)
        call(sandbox)


def test_a_command_that_met_a_fault_has_no_exit_code(sandbox, lease):
    pid = sandbox.commands.run("until [ -e go ]; do sleep 0.05; done", background=True, timeout=0).pid
    disturb(lease)
    command = sandbox.commands.connect(pid, timeout=0)
    sandbox.files.write("go", "")
    with pytest.raises(SandboxException, match=r"fault of the platform.*connection_cut"):
        command.wait()


def test_connections_that_the_caller_gives_up_are_no_fault(sandbox, lease):
    with connected(lease):
        [forked] = sandbox.fork(timeout=600)
        snapshot = sandbox.create_snapshot()
        sandbox.pause()
        sandbox.connect()
    with forked, Sandbox.create(snapshot.snapshot_id) as restored:
        assert [out(each, "echo sound") for each in (sandbox, restored, forked)] == ["sound"] * 3
    Sandbox.delete_snapshot(snapshot.snapshot_id)
