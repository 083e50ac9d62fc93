"""The cluster of the clients' tests, and the template for episodes in Node and Go."""

import subprocess
from pathlib import Path

import pytest

pytest_plugins = ["clients.conftest"]

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def languages(cluster, tmp_path_factory):
    """Builds the template "languages", unless a running cluster has it already."""
    if cluster.paddock("template", "inspect", "languages", check=False).returncode == 0:
        return
    files = subprocess.check_output(["tools/run.sh", "where", "languages"], cwd=ROOT, text=True).strip()
    dockerfile = tmp_path_factory.mktemp("languages") / "Dockerfile"
    dockerfile.write_text("FROM base\nCOPY . /\n")
    cluster.paddock("template", "build", "languages", "--dockerfile", dockerfile, "--context", f"{files}/root")
