"""The work of the scenario "suites": imports, computing, files and child processes, as in a project's tests."""

import ast
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("module", [ast, inspect, json, shutil, subprocess])
def test_a_module_survives_unparsing(module):
    tree = ast.parse(inspect.getsource(module))
    assert ast.dump(ast.parse(ast.unparse(tree))) == ast.dump(tree)


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_of_files_is_copied(tmp_path, seed):
    source = tmp_path / "source"
    source.mkdir()
    for i in range(10):
        (source / f"{i}.json").write_text(json.dumps(list(range(seed * i))))
    copy = Path(shutil.copytree(source, tmp_path / "copy"))
    assert sum(len(json.loads(path.read_text())) for path in copy.iterdir()) == seed * 45


@pytest.mark.parametrize("n", range(3))
def test_a_child_process_answers(n):
    assert int(subprocess.check_output([sys.executable, "-c", f"print({n} + 1)"])) == n + 1
