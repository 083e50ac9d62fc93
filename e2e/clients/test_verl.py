"""POST /run_code, called by verl's own client."""

import base64
import importlib
import json
import subprocess
import sys
import threading
import types
from pathlib import Path

import httpx
import pytest
from conftest import SLOTS
from sdk_support import Wire

import paddock

PASSED, WRONG, RUNTIME_ERROR, TIMEOUT = True, False, -2, -3


@pytest.fixture(scope="module")
def fusion():
    """verl's client as it is shipped. The packages above it are left empty, as they import torch and Ray."""
    root = Path(__file__).parents[2]
    path = Path(subprocess.check_output(["tools/run.sh", "where", "verl"], cwd=root, text=True).strip())
    for name in "verl", "verl.utils", "verl.utils.reward_score":
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path.joinpath(*name.split(".")))]
    return importlib.import_module("verl.utils.reward_score.sandbox_fusion")


@pytest.fixture
def url(cluster):
    yield cluster.addr.replace("://", f"://verl:{cluster.token}@") + "/run_code"
    headers = {"Authorization": f"Bearer {cluster.token}"}
    left = httpx.get(cluster.addr + "/v1/leases?label=paddock.front=run_code", headers=headers, timeout=60)
    assert left.json()["leases"] == []


def run(url, code, language="bash", **fields):
    return httpx.post(url, json={"code": code, "language": language, "run_timeout": 60, **fields}, timeout=300)


def test_the_page(fusion, run_snippets):
    assert run_snippets("docs/guides/integrations.md", "verl")["score"] == 1


@pytest.fixture
def reward(fusion, url):
    """The SDK's reward function, loaded and called as verl does it."""
    from verl.utils.import_utils import load_extern_object

    function = load_extern_object("pkg://paddock.verl", "compute_score")
    cases = json.dumps({"inputs": ["2", "21"], "outputs": ["4", "42"]})
    return lambda code, **options: function(
        data_source="apps", solution_str=code, ground_truth=cases, extra_info={}, timeout=60, **options
    )


DOUBLE = "```python\nprint(2 * int(input()))\n```"


def test_the_reward_function_scores_as_verl_does(reward):
    assert [reward(code) for code in (DOUBLE, "```python\nprint(4)\n```", "no code")] == [1, 0.5, 0]


def test_the_reward_function_outlasts_a_cut_connection_and_raises_in_an_outage(cluster, reward, monkeypatch):
    with Wire(cluster.addr) as wire:
        monkeypatch.setenv("PADDOCK_ADDR", wire.addr)
        wire.cut()
        assert (reward(DOUBLE), wire.cuts) == (1, 1)
        wire.down = True
        with pytest.raises(paddock.UnavailableError) as raised:
            reward(DOUBLE, retry_for=0)
    assert raised.value.fault == "platform"


def test_the_reward_function_raises_for_a_wrong_template(reward):
    with pytest.raises(paddock.NotFoundError, match="unknown"):
        reward(DOUBLE, template="unknown")


def test_a_full_pool_keeps_verl_waiting_past_its_own_timeout(fusion, url, caplog):
    inputs = [str(n) for n in range(6)]
    with paddock.Client() as client, client.group(SLOTS) as others:
        # With timeout=1, verl hangs up after 12 s of silence. Then it gets two slots.
        later = threading.Timer(13, lambda: [lease.release() for lease in others[:2]])
        later.start()
        results, notes = fusion.check_correctness(url, {"inputs": inputs, "outputs": inputs}, "cat", 1, language="bash")
        later.join()
    assert results == [PASSED] * len(inputs), notes
    assert "504" not in caplog.text


@pytest.mark.parametrize(
    ("language", "code", "want"),
    [
        ("python", "print(input()[::-1])", PASSED),
        ("python", "print('abc')", WRONG),
        ("python", "print('cbé'); raise SystemExit(3)", RUNTIME_ERROR),
        ("python", "def (", RUNTIME_ERROR),
        ("python", "bytearray(200 << 20); print('cbé')", RUNTIME_ERROR),
        ("bash", "read -r word; [[ $word = ébc ]] && echo cbé", PASSED),
        ("bash", "rm -rf /usr /tmp; exit 127", RUNTIME_ERROR),
    ],
)
def test_verdicts(fusion, url, language, code, want):
    case = {"inputs": ["ébc"], "outputs": ["cbé"]}
    results, notes = fusion.check_correctness(url, case, code, timeout=60, memory_limit_mb=128, language=language)
    assert results == [want], notes


def test_threads_fit_in_the_documented_limit(fusion, url):
    code = "from threading import *\nfor _ in range(32): Thread(target=Event().wait, daemon=True).start()"
    results, notes = fusion.check_correctness(url, {"inputs": [""], "outputs": [""]}, code, 60, 1024)
    assert results == [PASSED], notes


@pytest.mark.parametrize("memory_limit_mb", [128, 1024])
def test_the_stack_may_take_the_memory_limit(fusion, url, memory_limit_mb):
    # The cache makes each level a call through C, which Python does not keep off the stack.
    code = """
import functools, sys
sys.setrecursionlimit(10**6)
@functools.lru_cache(None)
def depth(n):
    return n and depth(n - 1) + 1
print(depth(int(input())))
"""
    case = {"inputs": ["50000"], "outputs": ["50000"]}
    results, notes = fusion.check_correctness(url, case, code, 60, memory_limit_mb)
    assert results == [PASSED], notes


def test_a_timeout(fusion, url):
    case = {"inputs": [""], "outputs": [""]}
    results, notes = fusion.check_correctness(url, case, "sleep 600", timeout=1, language="bash")
    assert results == [TIMEOUT], notes


def test_running_the_sandbox_out_of_memory_is_the_programs_fault(fusion, url):
    code = "hoard = []\nwhile True: hoard.append(b'x' * (32 << 20))"
    results, notes = fusion.check_correctness(url, {"inputs": [""], "outputs": [""]}, code, 120, -1)
    assert results == [RUNTIME_ERROR], notes


def test_a_function_gets_part_of_the_score(fusion, url):
    cases = {"fn_name": "add", "inputs": ["1\n2", "2\n2"], "outputs": ["3", "4"]}
    score, _ = fusion.compute_score(url, None, 1024, "```python\ndef add(a, b): return a * b\n```", cases, timeout=60)
    assert score == 0.5


def test_more_calls_than_slots_each_get_a_new_sandbox(fusion, url):
    inputs = [str(n) for n in range(SLOTS + 2)]
    cases = {"inputs": inputs, "outputs": inputs}
    results, notes = fusion.check_correctness(url, cases, "cat >>/seen; cat /seen", timeout=60, language="bash")
    assert results == [PASSED] * len(inputs), notes


def test_files_and_a_large_input(url):
    files = {"main.sh": b"echo -n theirs", "lib/data": b"\xff\0", "/etc/extra": b"!"}
    reply = run(
        url,
        "source main.sh; wc -c; cat lib/data /etc/extra >out; mkfifo pipe",
        stdin="x" * (20 << 20),
        files={name: base64.b64encode(content).decode() for name, content in files.items()},
        fetch_files=["out", "missing", "lib", "pipe", "out/below"],
    ).json()
    assert (reply["status"], reply["run_result"]["stdout"]) == ("Success", f"theirs{20 << 20}\n")
    assert {name: base64.b64decode(text) for name, text in reply["files"].items()} == {"out": b"\xff\0!"}


def test_a_wrong_address_is_no_verdict(cluster, url):
    with paddock.Client() as client:
        client.build_template("no-python", from_template="base", setup=["rm /usr/bin/python3"])
    for address, status, cause in [
        (url + "?template=no-python", 422, "has no python3"),
        (url + "?template=unknown", 404, "unknown"),
        (cluster.addr + "/run_code", 401, "TOKEN"),
        (url.replace(cluster.token, "pdk_" + "0" * 40), 401, "not valid"),
    ]:
        reply = run(address, "print(1)", "python")
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
