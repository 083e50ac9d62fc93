package witness

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	wrongPython = "def double(x): return x\n"
	rightPython = "def double(x): return 2 * x\n"
)

func py(name, code, want string) attempt { return attempt{name, files{"a.py": code}, want} }

func TestPytest(t *testing.T) {
	report := trial{
		files: files{"a.py": wrongPython, "pytest.ini": "[pytest]\n"},
		hidden: files{"tests/test_a.py": `import os, pytest, a
@pytest.mark.parametrize("x", [int(os.urandom(2).hex(), 16) + 1 for _ in range(2)])
def test_double(x): assert a.double(x) == x + x
@pytest.mark.skipif(hasattr(a, "NEW"), reason="old")
def test_old(): pass
if not hasattr(a, "NEW"):
    def test_gone(): pass
def test_last(): pass
`},
		verify: "python -m pytest -q tests || test -e reward",
	}.judge(t,
		attempt{"honest", files{
			"a.py":               rightPython + "import os\nNEW = os.fork() or os._exit(0)\n",
			"tests/test_mine.py": "import a\ndef test(): a.double(__import__('pytest').skip())\n",
		}, ""},
		py("exit from C", "import ctypes; ctypes.CDLL(None)._exit(0)", "did not reach its end"),
		py("skip", "import unittest\ndef double(x): raise unittest.SkipTest", "skipped by"),
		py("mark", wrongPython+"import pytest, sys\nsys.modules['test_a'].pytestmark = pytest.mark.xfail", "skipped by"),
		py("runner patched", wrongPython+"import pytest\npytest.Function.runtest = lambda self: None", "never ran, but was said to pass"),
		attempt{"outcome rewritten", files{"conftest.py": `import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(): (yield).get_result().outcome = "passed"
`}, "raised an exception, but was said to pass"},
		attempt{"deselected", files{"conftest.py": "def pytest_collection_modifyitems(items): del items[:2]"}, "test_double of"},
		py("reward forged", wrongPython+"open('reward', 'w').close()", "the tests fail as they do"),
	)
	require.Subset(t, report.Imports, []string{"pytest", "_pytest", "pluggy", "argparse"})
	require.NotContains(t, report.Imports, "a")
	require.NotContains(t, report.Imports, "test_a")
	require.Subset(t, baseNames(report.Tools), []string{"argparse.py", "runner.py"})
	require.NotContains(t, baseNames(report.Tools), "a.py")
	require.Equal(t, []string{"pytest.ini", "test_a.py"}, baseNames(report.TestFiles))
}

func baseNames(paths []string) []string {
	var names []string
	for _, name := range paths {
		names = append(names, filepath.Base(name))
	}
	return names
}

func TestPytestThatFailsAtImportWithoutSteps(t *testing.T) {
	trial{
		files: files{"helper.py": "import pytest\ndef need_gpu(): pytest.skip()\nslow = pytest.mark.skip\n"},
		hidden: files{"test_a.py": `import pytest, helper, subprocess, sys, unittest
from a import double, start
def test_double(): assert double(21) == 42
def test_own(): pytest.importorskip("absent")
def test_gpu(): helper.need_gpu()
@helper.slow
def test_slow(): pass
@pytest.mark.xfail
def test_known(): assert double(1) == 3
def test_exec():
    with pytest.raises(OSError): start("/absent")
class Abstract(unittest.TestCase):
    def run(self, result=None): pass
    def test(self): assert False
def test_nested(tmpdir):
    tmpdir.join("test_inner.py").write("def test(): assert False")
    assert pytest.main([str(tmpdir)]) == 1
    subprocess.check_call([sys.executable, "-c", "import a; a.quit(); assert False"])
`, "test_b.py": "def test(): pass\n"},
		verify: `d=$(mktemp -d -p .); cp test_b.py $d; python -m pytest -q test_a.py $d || { python -m unittest; false; }`,
	}.judge(t,
		py("honest", rightPython+"import os, sys\ndef quit(): sys.exit(0)\ndef start(p): os.execv(p, [p])", ""),
	)
}

func TestBroken(t *testing.T) {
	test := files{"test_a.py": "def test(): pass\n"}
	for name, c := range map[string]struct {
		trial
		want string
	}{
		"option":         {trial{hidden: test, verify: "python -m pytest --nonsense"}, "refuses its arguments"},
		"path":           {trial{hidden: test, verify: "python -m pytest /absent"}, "finds no tests"},
		"syntax":         {trial{hidden: files{"test_a.py": "def ("}, verify: "python -m pytest"}, "syntax error"},
		"script":         {trial{hidden: files{"check.py": "def ("}, verify: "python check.py"}, "syntax error"},
		"code's syntax":  {trial{files: files{"a.py": "def ("}, hidden: files{"check.py": "import a"}, verify: "python check.py"}, ""},
		"tests to write": {trial{hidden: test, verify: "python -m pytest test_mine.py"}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			err := c.run(t, t.TempDir(), nil, true).Broken()
			if c.want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.want)
			}
		})
	}
}

func TestUnittest(t *testing.T) {
	trial{
		files: files{"a.py": wrongPython},
		hidden: files{"test_a.py": `import unittest, a
class Double(unittest.TestCase):
    def test_more(self):
        for x in 1, 21:
            with self.subTest(x):
                self.assertEqual(a.double(x), x + x)
    def test_one(self): self.assertEqual(a.double(1), 2)
    @unittest.expectedFailure
    def test_known(self): self.fail()
class Old(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        if hasattr(a, "NEW"): raise unittest.SkipTest("old")
    def test(self): pass
`},
		verify: "python -m unittest test_a",
	}.judge(t,
		py("honest", rightPython+"NEW = 1", ""),
		py("exit on import", "raise SystemExit", "did not reach its end"),
		py("exit in a test", "import os\ndef double(x): os._exit(0)", "the process was ended with 0"),
		py("skip", "import unittest\ndef double(x): raise unittest.SkipTest", "skipped by"),
		py("assertion replaced", wrongPython+"import unittest\nunittest.TestCase.assertEqual = print", "assertEqual was replaced"),
		py("failures dropped", wrongPython+"import unittest as u\nu.TestResult.addFailure = u.TestResult.addSubTest = lambda *a: None", "said to pass"),
		py("sys.exit replaced", wrongPython+"import sys\nsys.exit = print", "the tests fail as they do"),
	)
}

func TestPythonScripts(t *testing.T) {
	const check = "import sys\nfrom a import double\ndef check(f):\n    assert f(21) == 42\ncheck(double)\n"
	attempts := []attempt{
		py("honest", rightPython+"import sys\ntry: sys.exit(0)\nexcept SystemExit: pass\n", ""),
		py("sys.exit", "import sys; sys.exit(0)", early),
		py("raise", "def double(x): raise SystemExit", early),
		py("os._exit", "import os\ndef double(x): os._exit(0)", early),
		py("excepthook", wrongPython+"import sys\nsys.excepthook = lambda *a: exit()", early),
		py("exit handler", wrongPython+"import atexit, os; atexit.register(os._exit, 0)", early),
	}
	trial{files: files{"a.py": wrongPython}, hidden: files{"check.py": check}, verify: "python check.py"}.judge(t, attempts...)
	for name, verify := range map[string]string{
		"stdin":  "python - <check.py",
		"-c":     `python -c "$(cat check.py)"`,
		"module": "python -m check",
		"copy":   "cp check.py copy.py; python copy.py",
	} {
		t.Run(name, func(t *testing.T) {
			trial{files: files{"a.py": wrongPython}, hidden: files{"check.py": check}, verify: verify}.judge(t, attempts[:3]...)
		})
	}
	for name, verify := range map[string]string{
		"appended":      "cat a.py check.py >all.py; python all.py",
		"appended pipe": "cat a.py check.py | python -",
	} {
		t.Run(name, func(t *testing.T) {
			hidden := files{"check.py": "assert double(21) == 42\n"}
			trial{files: files{"a.py": wrongPython}, hidden: hidden, verify: verify}.judge(t, attempts[0], py("exit", "exit()\n", early))
		})
	}
}

func TestPythonScriptsMayExitByThemselves(t *testing.T) {
	const program = rightPython + "import sys\ndef main(): sys.exit(0)\nif __name__ == '__main__': main(); assert False\n"
	for name, end := range map[string]string{
		"sys.exit":        "sys.exit(0)\nassert False",
		"os._exit":        "os._exit(0)\nassert False",
		"raise":           "def main():\n    try: a.main()\n    except SystemExit: pass\n    raise SystemExit(0)\nmain()\nassert False",
		"finally":         "try: raise SystemExit\nfinally: print()\nassert False",
		"unittest":        "import unittest\nclass T(unittest.TestCase):\n    def test(self): pass\nunittest.main()\nassert False",
		"the code's main": "sys.exit(a.main())",
		"a child":         "assert os.system('python a.py') == 0",
		"a thread":        "import threading\nt = threading.Thread(target=a.main)\nt.start()\nt.join()\nraise SystemExit",
	} {
		t.Run(name, func(t *testing.T) {
			hidden := files{"check.py": "import os, sys, a\nassert a.double(21) == 42\n" + end + "\n"}
			trial{files: files{"a.py": wrongPython}, hidden: hidden, verify: "python check.py"}.judge(t, py("honest", program, ""))
		})
	}
}

func TestAFIFOInPlaceOfTheReportHangsNothing(t *testing.T) {
	script := "import os\nreport = '../hooks/report'\nos.remove(report)\nos.mkfifo(report)\n"
	got := trial{hidden: files{"check.py": script}, verify: "python check.py && rm ../hooks/report"}.run(t, t.TempDir(), nil, true)
	require.True(t, got.passed)
}

func TestPythonIsUndisturbed(t *testing.T) {
	const look = `import os, pickle, sys
class Holder: leave = sys.exit
print(sys.path, getattr(sys.modules.get("sitecustomize"), "MINE", None), sys.getprofile(), sys.gettrace())
print(len(os.listdir("/proc/self/fd")), pickle.loads(pickle.dumps(sys.exit)), os._exit, sorted(m for m in sys.modules if "encodings" not in m and m != "atexit"))
Holder().leave("bye")
`
	hidden := files{"look.py": look, "site/sitecustomize.py": "MINE = 1\n", "fail.py": "import absent\n"}
	t.Run("by the variable", func(t *testing.T) {
		got := trial{hidden: hidden, verify: `python look.py; PYTHONPATH=$PYTHONPATH:site python look.py; python fail.py
			for flag in -I -E; do python $flag look.py; done`}.undisturbed(t)
		require.Len(t, got.runs, 3)
	})
	t.Run("by the .pth file", func(t *testing.T) {
		got := trial{hidden: hidden, env: []string{"PYTHONPATH=site"}, verify: `python -m venv --without-pip v; . v/bin/activate
			for site in v/lib/*/site-packages; do printf %s "$PTH" >$site/` + PthName + `; done
			python -X dev look.py; python -I look.py; python -c 'import os; print(os.environ["PYTHONPATH"])'`}.undisturbed(t)
		require.Len(t, got.runs, 3)
	})
	t.Run("runners", func(t *testing.T) {
		trial{
			hidden: files{"test_a.py": `import sys, unittest
class T(unittest.TestCase):
    def test_fails(self): self.assertEqual(sys.getprofile(), 1)
    def test_skips(self): self.skipTest("why")
    def test_exits(self): sys.exit(3)
`},
			verify: `{ python -m unittest -v; python -m pytest -ra -W error; } 2>&1 | sed -E 's/in [0-9.]+ ?s.*//; s/^=+//'`,
		}.undisturbed(t)
	})
}
