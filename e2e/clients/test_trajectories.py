"""Trajectories through the SDK, and from the store through pandas and DuckDB."""

import re

import duckdb
import pytest
from conftest import ROOT
from sdk_support import FLAVOURS, eventually, open_client

import paddock


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_annotate_and_read(cluster, flavour):
    with open_client(flavour) as client:
        with client.lease() as lease:
            lease.exec("echo hi")
            assert [record["kind"] for record in lease.trajectory()] == ["start", "command", "result"]
            lease.annotate(labels={"grader": "v2"})
        for reward in 1, 0:
            client.annotate(lease.id, reward, idempotency_key="one")
        notes = [record["annotation"] for record in client.trajectory(lease.id) if record["kind"] == "annotation"]
        assert sorted(notes, key=str) == [{"labels": {"grader": "v2"}}, {"reward": 0}]
        with pytest.raises(paddock.PaddockError, match="reward, labels or both"):
            lease.annotate()
        with pytest.raises(paddock.PaddockError, match="no trajectory"):
            client.trajectory("0" * 20)


def test_the_page_reads_the_store(cluster, run_snippets, monkeypatch):
    store = cluster.dir / "store"
    monkeypatch.setenv("STORE", str(store))
    names = run_snippets("docs/guides/debugging.md")
    lease = names["lease"].id
    assert list(names["records"].query("lease == @lease and kind == 'annotation'")["annotation"]) == [{"reward": 1}]

    eventually(lambda: any('"kind":"state"' in path.read_text() for path in store.rglob(f"{lease}-stay-000001.jsonl")))
    stay = names["pandas"].read_json(next(store.rglob(f"{lease}-stay-000001.jsonl")), lines=True)
    assert list(stay["kind"]) == ["start", "command", "result", "state"]

    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/guides/debugging.md").read_text(), re.DOTALL)
    assert (lease, 1) in duckdb.sql(query.replace("STORE", str(store))).fetchall()


def test_a_sandbox_of_e2b_replays(cluster):
    from e2b import Sandbox

    with Sandbox.create() as sandbox:
        sandbox.files.write("a.txt", "one\n")
        sandbox.commands.run("cat a.txt; echo two >&2")
        sandbox.commands.run("od -N8 /dev/urandom")
    done = cluster.paddock("replay", sandbox.sandbox_id, check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "/dev/urandom" in done.stdout.splitlines()[0]
