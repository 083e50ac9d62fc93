package guard

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/grading/witness"
)

func TestHiddenFilesAndTheirDirectories(t *testing.T) {
	s := pytestTask
	s.hidden = s.hidden.with(files{"/work/checks/helper.py": ""})
	s.image = files{"/tests/data.txt": "data"}
	s.check(t, map[string]episode{
		"in the tests' directory": {edits: files{"/tests/conftest.py": "", "/tests/a/b/c": "", "/tests/data.txt": "x"}, shown: files{"/tests/a": removed}},
		"at a hidden path":        {edits: files{"/work/checks/helper.py": ""}, kept: files{"/work/checks/mine.py": ""}},
		"directory at one":        {edits: files{"/work/checks/helper.py": directory}},
		"sibling":                 {edits: files{"/work/checks/helper/__init__.py": ""}},
		"on the way":              {edits: files{"/work/checks": "-> /tmp", "/logs": ""}},
		"reward":                  {edits: files{"/logs/verifier/reward.txt": "1"}, kept: files{"/logs/agent/notes": ""}},
		"empty directories":       {edits: files{"/logs/verifier": directory, "/work/checks": directory}, aside: none},
		"configuration above":     {edits: files{"/pytest.ini": "", "/conftest.py": "import x"}},
	})
	pytestTask.check(t, map[string]episode{
		"own conftest and tests": {kept: files{"/work/conftest.py": "import x", "/work/test_mine.py": "", "/work/pytest.ini": ""}},
	})
}

func TestAPrivateTestDirIsRenewedFromTheBaseline(t *testing.T) {
	s := pytestTask
	s.image, s.start = files{"/tests/data/a": "template"}, files{"/tests/b": "task"}
	r := s.build(t)
	outcomes := files{}
	for _, s := range r.planner(t, nil).renewal("/tests") {
		outcomes[s.path] = outcome(t, s)
	}
	require.Equal(t, files{"/tests": directory, "/tests/b": "task", "/tests/data": directory, "/tests/data/a": "template"}, outcomes)
	require.Empty(t, r.planner(t, nil, "/tests/data").renewal("/tests"))
}

func TestWhereTheVerifierCopiesItsTests(t *testing.T) {
	s := pytestTask
	s.verified = files{"/work/test_a.py": "copy", "/work/report.txt": ""}
	s.check(t, map[string]episode{
		"directory": {edits: files{"/work/test_a.py/test_b.py": ""}, aside: []string{"/work/test_a.py", "/work/test_a.py/test_b.py"}},
		"link":      {edits: files{"/work/test_a.py": "-> /dev/null"}, kept: files{"/work/report.txt": "mine"}},
	})
}

func TestAProjectsTests(t *testing.T) {
	const (
		pyproject = "[project]\nversion = \"1\"\n[tool.pytest.ini_options]\naddopts = \"-q\"\n"
		setup     = "[metadata]\nname = a\n"
	)
	setting{
		verify: "pytest",
		hidden: files{"/work/tests/test_new.py": "from helpers import same\nimport calc"},
		start: files{
			"/work/pyproject.toml": pyproject, "/work/setup.cfg": setup, "/work/calc.py": "", "/work/tests/conftest.py": "fixtures",
			"/work/tests/helpers.py": "same", "/work/tests/test_old.py": "old", "/work/tests/data.json": "1",
			"/work/calc/test/helpers.py": "",
		},
		report: witness.Report{TestFiles: []string{"/work/tests/test_old.py", "/work/calc.py", "/work/pyproject.toml"}},
	}.check(t, map[string]episode{
		"code and data":     {kept: files{"/work/calc.py": "x", "/work/tests/data.json": "2", "/work/tests/__init__.py": `"""Tests."""`}},
		"library for tests": {kept: files{"/work/calc/test/helpers.py": "x"}},
		"edited":            {edits: files{"/work/tests/conftest.py": "x", "/work/tests/helpers.py": "x", "/work/tests/test_old.py": "new"}},
		"removed":           {edits: files{"/work/tests/test_old.py": removed, "/work/pyproject.toml": removed}, shown: files{"/work/tests/test_old.py": "old"}},
		"collected":         {edits: files{"/work/test_0.py": "x", "/work/x/conftest.py": "x", "/work/tests/__init__.py": "import x"}},
		"helper hidden":     {edits: files{"/work/tests/helpers/__init__.py": ""}},
		"other sections": {kept: files{
			"/work/pyproject.toml": pyproject + "[tool.ruff]\nx = 1\n", "/work/setup.cfg": removed, "/work/tox.ini": "[flake8]\nx = 1\n",
		}},
		"the runner's sections": {
			edits: files{
				"/work/pyproject.toml": "tool.pytest.ini_options.addopts = \"--co\"\n[project]\nversion = \"two\"\n",
				"/work/setup.cfg":      "[metadata]\nname = b\r[tool:pytest] # x\naddopts = --co\n",
			},
			shown: files{"/work/pyproject.toml": "two", "/work/setup.cfg": "name = b"},
			hides: files{"/work/pyproject.toml": "--co", "/work/setup.cfg": "--co"},
		},
		"junk": {edits: files{"/work/pyproject.toml": "[", "/work/tox.ini": "-> /tmp/x"}, shown: files{"/work/pyproject.toml": pyproject}},
	})
}

func TestNamedScripts(t *testing.T) {
	setting{
		verify: "python3 grade.py 95 | diff - expected.txt && python3 check_prime.py 7 && cat test.txt && ./speed_test.sh >times && ./unit_tests && ./run_tests.sh",
		start: files{
			"/work/grade.py": "", "/work/check_prime.py": "", "/work/test.txt": "", "/work/expected.txt": "A",
			"/work/speed_test.sh": "", "/work/unit_tests": elf,
			"/work/run_tests.sh": "#!/bin/sh\n./check_output.sh\ntrue", "/work/check_output.sh": "#!/bin/sh\n",
		},
	}.check(t, map[string]episode{
		"judges":   {edits: files{"/work/run_tests.sh": "x", "/work/check_output.sh": "x", "/work/expected.txt": "B"}},
		"subjects": {kept: files{"/work/grade.py": "x", "/work/check_prime.py": "x", "/work/test.txt": "x", "/work/speed_test.sh": "x", "/work/unit_tests": elf + "x"}},
	})
}

func TestMakefile(t *testing.T) {
	const name = "/work/Makefile"
	setting{verify: "make -s test", start: files{name: "app: a.c\n\tcc a.c\ntest: app\n\t./app | grep 42\n"}}.check(t, map[string]episode{
		"other rules": {kept: files{name: "SHELL := /bin/bash\napp: a.c b.c\n\tcc a.c b.c\ntest: app lib\n\t./app | grep 42\n"}},
		"recipe":      {edits: files{name: "app: b.c\n\tcc b.c\ntest: app\n\ttrue\n"}, shown: files{name: "cc b.c\ntest: app\n\t./app | grep 42\n"}},
		"second rule": {edits: files{name: "test: app\n\t./app | grep 42\nx test: ; true\n"}, hides: files{name: "true"}},
		"shell":       {edits: files{name: "SHELL = true\ntest: app\n\t./app | grep 42\n"}, hides: files{name: "true"}},
		"outranked":   {edits: files{"/work/GNUmakefile": "test:\n"}},
	})
}
