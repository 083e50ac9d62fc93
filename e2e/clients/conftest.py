"""One `paddock dev` for all tests of the clients.

PADDOCK_BIN names the binaries' directory in place of bin/. PADDOCK_TEST_DIR names a `paddock dev`
that is already running, which saves its start.
"""

import ast
import asyncio
import dataclasses
import inspect
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PADDOCK = Path(os.environ.get("PADDOCK_BIN", ROOT / "bin")).resolve() / "paddock"
SLOTS = 16

# Set before any client is imported: none may find its maker's servers, a proxy or a user's settings.
for name in list(os.environ):
    if name.startswith("E2B_") or name.lower().endswith("_proxy"):
        del os.environ[name]
HOME = tempfile.TemporaryDirectory(prefix="paddock-clients-")
os.environ.update(
    E2B_API_URL="http://127.0.0.1:1",
    E2B_SANDBOX_URL="http://127.0.0.1:1",
    E2B_VOLUME_API_URL="http://127.0.0.1:1",
    E2B_DOMAIN="localhost",
    DO_NOT_TRACK="1",
    HARBOR_TELEMETRY="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    MSWEA_GLOBAL_CONFIG_DIR=HOME.name,
    MSWEA_SILENT_STARTUP="1",
)


@dataclasses.dataclass
class Cluster:
    dir: Path
    env: dict

    @property
    def addr(self):
        return self.env["PADDOCK_ADDR"]

    @property
    def token(self):
        return self.env["PADDOCK_TOKEN"]

    def paddock(self, *args, check=True):
        """Runs the CLI, and returns the finished process."""
        done = subprocess.run([PADDOCK, *args], capture_output=True, text=True, timeout=600, check=False)
        assert not check or done.returncode == 0, done.stderr
        return done


def attach(directory):
    script = '. "$1/env" && env -0'
    path = {"PATH": os.environ["PATH"]}
    listed = subprocess.check_output(["sh", "-c", script, "sh", directory], env=path, text=True)
    env = dict(entry.split("=", 1) for entry in listed.split("\0") if entry)
    for key in "PWD", "SHLVL", "_":
        env.pop(key, None)
    for key in "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL":
        env.setdefault(key, env["PADDOCK_ADDR"])
    env.setdefault("E2B_API_KEY", env["PADDOCK_TOKEN"])
    os.environ.update(env)
    return Cluster(Path(directory), env)


@pytest.fixture(scope="session")
def cluster():
    """The cluster. Its variables are in os.environ from here on."""
    if running := os.environ.get("PADDOCK_TEST_DIR"):
        yield attach(running)
        return
    directory = tempfile.mkdtemp(prefix="pdk")
    # With setpriv it also stops, and cleans up, if the tests are killed.
    command = ["setpriv", "--pdeathsig=TERM", PADDOCK, "dev", f"--dir={directory}", f"--slots={SLOTS}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dev:
        try:
            assert dev.stdout.readline(), "paddock dev did not start"
            yield attach(directory)
        finally:
            dev.send_signal(signal.SIGTERM)
            dev.communicate()
    assert dev.returncode == 0, f"paddock dev failed; see {directory}"
    shutil.rmtree(directory)


@pytest.fixture
def run_snippets(cluster, tmp_path, monkeypatch):
    """Runs the Python blocks of a page, or of one of its "##" sections, in order, and returns their variables."""

    def run(page, section=None):
        text = (ROOT / page).read_text()
        start, end = 0, len(text)
        if section:
            start = text.index(f"\n## {section}\n")
            end = (text + "\n## ").index("\n## ", start + 1)
        fenced = re.compile(r"^(`{3,})python\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
        blocks = list(fenced.finditer(text, start, end))
        assert blocks, f"{page} has no Python"
        monkeypatch.chdir(tmp_path)
        names = {"__name__": "__main__"}
        for block in blocks:
            # The padding makes a traceback give the page's line numbers.
            source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
            result = eval(compile(source, ROOT / page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(result):
                asyncio.run(result)
        return names

    return run
