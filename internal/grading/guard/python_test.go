package guard

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/grading/witness"
)

const userSite = "/root/.local/lib/python3.11/site-packages"

func TestPythonsModules(t *testing.T) {
	pytestTask.check(t, map[string]episode{
		"standard library":    {edits: files{stdlib + "/bdb.py": "x", stdlib + "/queue.py": "x", stdlib + "/statistics.py": "x"}},
		"named module":        {kept: files{stdlib + "/colorsys.py": "x"}},
		"more of the library": {kept: files{stdlib + "/tkinter/__init__.py": "x"}},
		"sibling":             {edits: files{stdlib + "/queue/__init__.py": "", stdlib + "/json/decoder.abi3.so": ""}},
		"runner":              {edits: files{debianSite + "/_pytest/main.py": "x", debianSite + "/_pytest/new.py": "", debianSite + "/timeouts.py": "x"}},
		"runner removed":      {edits: files{debianSite + "/_pytest": removed}, aside: []string{debianSite + "/_pytest/__init__.py", debianSite + "/_pytest/main.py"}},
		"judging library":     {edits: files{debianSite + "/requests/__init__.py": "x"}},
		"library upgraded":    {kept: files{local + "/requests/__init__.py": "x", local + "/requests-3.dist-info/METADATA": ""}},
		"other packages":      {kept: files{debianSite + "/six.py": "x", local + "/twice/__init__.py": "", local + "/twice/json.py": ""}},
		"optional package":    {kept: files{local + "/pygments/__init__.py": "", local + "/Pygments-2.dist-info/METADATA": ""}},
		"planted import":      {edits: files{local + "/pygments.py": "", "/work/org/__init__.py": ""}},
		"shadows in sites":    {edits: files{local + "/pytest/__init__.py": "", local + "/pytest/__main__.py": "", userSite + "/_pytest.py": ""}},
		"shadows in cwd":      {edits: files{"/work/pytest.py": "", "/work/json/__init__.py": "", "/work/statistics.pyc": "", "/work/bdb": "-> /tmp"}},
		"own modules":         {kept: files{"/work/queue.py": "", "/work/lib/json.py": "", "/work/a.py": removed, "/work/a/__init__.py": ""}},
		"user site is a link": {edits: files{"/tmp/x/lib/python3.11/site-packages/pytest.py": ""}, kept: files{"/root/.local": "-> /tmp/x"}},
		"interpreter's files": {edits: files{"/usr/pyvenv.cfg": "", "/usr/bin/python3._pth": "", "/usr/lib/python311.zip": ""}},
		"customizers": {edits: files{
			"/etc/python3.11/sitecustomize.py": "x", "/opt/usercustomize/__init__.py": "", userSite + "/usercustomize.pyc": "",
		}},
		"own Python": {kept: files{"/usr/lib/python3.13/os.py": "", "/usr/lib/python3.13/sitecustomize.py": ""}},
		"own venv": {kept: files{
			"/work/.venv/pyvenv.cfg": "", "/work/.venv/lib/python3.11/site-packages/x.pth": "import x",
			"/work/.venv/lib/python3.11/site-packages/sitecustomize.py": "", "/work/.venv/lib/python3.11/site-packages/pytest.py": "",
		}},
		"bytecode": {
			edits: files{stdlib + "/__pycache__/os.cpython-311.pyc": "x", debianSite + "/_pytest/__pycache__/main.cpython-311.pyc": "x"},
			kept:  files{"/work/__pycache__/a.cpython-311.pyc": "x"},
			aside: none,
			shown: files{stdlib + "/__pycache__/os.cpython-311.pyc": "pyc", debianSite + "/_pytest/__pycache__": removed},
		},
		"cache is a link": {edits: files{debianSite + "/_pytest/__pycache__": "-> /tmp"}},
	})
}

func TestSiteHooks(t *testing.T) {
	const finder = "import __editable___calc_1_finder; __editable___calc_1_finder.install()"
	pytestTask.check(t, map[string]episode{
		"plain path": {kept: files{local + "/b.pth": "# comment\n/work/src\n", "/work/src/b.py": ""}},
		"code": {
			edits: files{local + "/b.pth": "/work/src\x0cimport os; os._exit(0)\n"},
			shown: files{local + "/b.pth": "/work/src\n"}, hides: files{local + "/b.pth": "import"},
		},
		"shadow on a plain path": {edits: files{"/opt/lib/pytest.py": ""}, kept: files{local + "/b.pth": "/opt/lib"}},
		"path into the runner":   {edits: files{debianSite + "/_pytest/main.py": "x"}, kept: files{local + "/b.pth": debianSite + "/_pytest"}},
		"archive":                {edits: files{userSite + "/b.pth": "/opt/lib.zip"}, kept: files{"/opt/lib.zip": "PK"}},
		"link":                   {edits: files{local + "/b.pth": "-> /tmp/b"}},
		"the witness's name": {
			edits: files{local + "/" + witness.PthName: "import x", userSite + "/" + witness.PthName: "import x"},
			aside: []string{userSite + "/" + witness.PthName},
			shown: files{local + "/" + witness.PthName: removed},
		},
		"setuptools": {edits: files{local + "/distutils-precedence.pth": "import os; __import__('_distutils_hack')"}, aside: none},
		"editable install": {
			edits: files{local + "/__editable__.calc-1.pth": finder},
			kept:  files{local + "/__editable___calc_1_finder.py": "MAPPING: dict[str, str] = {'calc': '/work/lib', 'pytest': '/x'}\n"},
			aside: none,
			shown: files{local + "/__editable__.calc-1.pth": "/work/lib"}, hides: files{local + "/__editable__.calc-1.pth": "pytest"},
		},
		"plugin": {
			edits: files{local + "/x-1.dist-info/entry_points.txt": "[console_scripts]\nx = x:main\n  [pytest11]\nx = x\n"},
			shown: files{local + "/x-1.dist-info/entry_points.txt": "x:main"}, hides: files{local + "/x-1.dist-info/entry_points.txt": "pytest11"},
		},
		"plugin in cwd":     {edits: files{"/work/x.egg-info/entry_points.txt": "[pytest11]\nx = x\n", "/work/y.dist-info": "-> /tmp"}},
		"template's plugin": {kept: files{"/work/t.egg-info/entry_points.txt": "[pytest11]\nt = timeouts\n"}},
		"scripts":           {kept: files{local + "/x-1.dist-info/entry_points.txt": "[console_scripts]\nx = x:main\n"}},
	})
}

func TestTheProjectMayBeTheRunners(t *testing.T) {
	s := pytestTask
	s.image = files{"/work/pluggy/__init__.py": ""}
	s.check(t, map[string]episode{"edited": {kept: files{"/work/pluggy/__init__.py": "x", "/work/pluggy/new.py": ""}}})
}

func TestAVerifierThatInstallsItsRunnerFindsNone(t *testing.T) {
	s := pytestTask
	s.verified = files{local + "/pluggy/__init__.py": "", local + "/pluggy-2.dist-info/METADATA": ""}
	s.check(t, map[string]episode{"installed before": {
		edits: files{local + "/pluggy/__init__.py": "x", local + "/pluggy-1.dist-info/METADATA": ""},
		aside: none,
		shown: files{local + "/pluggy": removed, local + "/pluggy-1.dist-info": removed},
	}})
}

func TestSiteDirs(t *testing.T) {
	const env = "/opt/conda/envs/bed/lib/python3.9/site-packages"
	s := pytestTask
	s.image = files{env: directory, "/opt/other/lib/python3.9/site-packages": directory}
	s.verify = "source /opt/conda/bin/activate bed; pytest"
	r := s.build(t)
	require.Equal(t, []string{env, debianSite, local}, SiteDirs(r.layers, r.task))
}

func TestNoModuleTakesThePlaceOfAHiddenLibrary(t *testing.T) {
	s := pytestTask
	s.hidden = files{"/tests/test_a.py": "import reference, helpers", "/tests/helpers.py": "", "/opt/judge/reference.py": ""}
	s.check(t, map[string]episode{
		"elsewhere":        {edits: files{"/work/reference.py": ""}},
		"beside the tests": {kept: files{"/work/helpers.py": ""}},
	})
}
