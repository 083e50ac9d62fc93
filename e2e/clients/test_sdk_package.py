"""The SDK as a user gets it: from a git URL, and from its manual."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import paddock

SDK = Path(__file__).resolve().parents[2] / "sdk/python"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_builds_as_a_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, SDK)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("paddock/")}
    assert packed == {str(file.relative_to(SDK / "src")) for file in SDK.glob("src/**/*.py")} | {"paddock/py.typed"}


def test_it_installs_from_a_git_url(cluster, tmp_path):
    repo, site = tmp_path / "repo", tmp_path / "site"
    shutil.copytree(SDK, repo / "sdk/python", ignore=shutil.ignore_patterns("__pycache__"))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    git = ["git", "-C", repo, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in ["init"], ["add", "."], ["commit", "-m", "SDK"]:
        run(*git, *step, env=env)
    options = ["--no-cache", "--no-index", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    run("uv", "pip", "install", *options, "--target", site, f"git+file://{repo}#subdirectory=sdk/python", env=env)

    # It must need nothing that only an extra brings.
    code = """
import sys
sys.modules.update(dict.fromkeys(["harbor", "minisweagent", "pydantic"]))
import paddock
print(paddock.__file__, paddock.Client().lease().exec("echo hi").stdout, end="")
"""
    assert run(sys.executable, "-c", code, env=env | {"PYTHONPATH": str(site)}) == f"{site}/paddock/__init__.py hi\n"


def test_the_manual_runs(run_snippets, capsys):
    assert run_snippets("docs/reference/clients.md")["rewards"] == [1.0, 0.0, 0.0]
    assert capsys.readouterr().out.startswith("42\n")
    grading = run_snippets("docs/guides/grading.md")
    assert (grading["rewards"], list(grading["cheats"])) == ([1.0, 0.0, 0.0, 0.0], ["/usr/local/bin/python3"])


def test_the_readme(run_snippets, capsys):
    run_snippets("README.md")
    assert capsys.readouterr().out == "[1.0, 0.0]\n"


def test_the_package_s_readme(run_snippets, capsys):
    run_snippets("sdk/python/README.md")
    assert capsys.readouterr().out == "ok 1.0\n"


def test_the_tutorial(cluster, run_snippets, capsys):
    page = "docs/start/tutorial.md"
    dockerfile = re.search(r"(?s)Dockerfile <<'END'\n(.*?\n)END\n", (SDK.parents[1] / page).read_text())[1]
    with paddock.Client() as client:
        client.build_template("double", dockerfile_text=dockerfile)
        run_snippets(page)
        client.delete_template("double")
    assert capsys.readouterr().out == "0.0 ['/work/pytest.py']\n1.0 []\n"
