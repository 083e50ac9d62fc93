package guard

import (
	"cmp"
	"context"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/grading/witness"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// files has contents by path. A content can also be one of the constants, or a link as "-> target".
type files map[string]string

const (
	removed   = "(removed)"
	directory = "(directory)"
	emptied   = "(opaque directory)"
	elf       = "\x7fELF"

	stdlib = "/usr/lib/python3.11"
	local  = "/usr/local/lib/python3.11/dist-packages"
)

// debian is the template of all cases, in small.
var debian = files{
	"/bin": "-> usr/bin", "/lib": "-> usr/lib", "/usr/local/bin": directory, "/usr/local/sbin": directory, "/root": directory,
	"/usr/bin/bash": elf, "/usr/bin/dash": elf, "/usr/bin/sh": "-> dash", "/usr/bin/diff": elf, "/usr/bin/curl": elf,
	"/usr/bin/awk": "-> /etc/alternatives/awk", "/etc/alternatives/awk": "-> /usr/bin/mawk", "/usr/bin/mawk": elf,
	"/usr/bin/python3": "-> python3.11", "/usr/bin/python3.11": elf, "/usr/lib/git-core/git-log": elf,
	"/usr/lib/x86_64-linux-gnu/libz.so.1": "-> libz.so.1.2", "/usr/lib/x86_64-linux-gnu/libz.so.1.2": elf,
	"/usr/share/perl5/Text/Wrap.pm": "1;", "/usr/share/perl5/Test/More.pm": "1;", "/usr/share/doc/x/example.sh": ":",
	"/etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n", "/etc/services": "", "/etc/profile": "",
	stdlib + "/os.py": "os", stdlib + "/colorsys.py": "colorsys", stdlib + "/bdb.py": "bdb", stdlib + "/queue.py": "queue",
	stdlib + "/json/__init__.py": "json", stdlib + "/json/decoder.py": "decoder", stdlib + "/statistics.py": "statistics",
	stdlib + "/__pycache__/os.cpython-311.pyc": "pyc", stdlib + "/sitecustomize.py": "-> /etc/python3.11/sitecustomize.py",
	"/etc/python3.11/sitecustomize.py": "", local: directory,
	debianSite + "/pytest/__init__.py": "pytest", debianSite + "/_pytest/__init__.py": "", debianSite + "/_pytest/main.py": "main",
	debianSite + "/pytest-7.dist-info/METADATA": "", debianSite + "/requests/__init__.py": "requests", debianSite + "/six.py": "six",
	debianSite + "/timeouts.py": "", debianSite + "/timeouts-1.dist-info/entry_points.txt": "[pytest11]\nt = timeouts\n",
	"/usr/local/go/bin/go": elf, "/usr/local/bin/go": "-> ../go/bin/go", "/usr/local/go/pkg/tool/link": elf,
	"/usr/local/go/src/testing/testing.go": "package testing", "/root/go/pkg/mod/x.test/cmp@v1.0.0/cmp.go": "package cmp",
	"/usr/local/bin/npm": "-> ../lib/node_modules/npm/bin/cli.js", "/usr/local/bin/node": elf,
	"/usr/local/lib/node_modules/npm/bin/cli.js": "cli", "/usr/local/lib/node_modules/npm/lib/run.js": "run",
}

func writeLayer(t testing.TB, content files) string {
	root := t.TempDir()
	for name, text := range content {
		host := filepath.Join(root, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(host), 0o755))
		target, isLink := strings.CutPrefix(text, "-> ")
		switch {
		case isLink:
			require.NoError(t, os.Symlink(target, host))
		case text == directory:
			require.NoError(t, os.MkdirAll(host, 0o755))
		default:
			require.NoError(t, os.WriteFile(host, []byte(text), 0o600))
			require.NoError(t, os.Chmod(host, modeOf(text)))
		}
	}
	return root
}

func modeOf(text string) fs.FileMode {
	if strings.HasPrefix(text, elf) || strings.HasPrefix(text, "#!") {
		return 0o755
	}
	return 0o644
}

// with returns f after more changes.
func (f files) with(more files) files {
	all := files{}
	maps.Copy(all, f)
	maps.Copy(all, more)
	return all
}

// changes lists f as a runtime would, on top of the layers.
func (f files) changes(layers []string) (changes []sandbox.Change) {
	all := f.with(nil)
	for name := range f {
		for _, dir := range upward(parent(name)) {
			all[dir] = cmp.Or(all[dir], directory)
		}
	}
	lower := newTemplate(layers)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		text := all[name]
		c := sandbox.Change{Path: name, Mode: modeOf(text), Size: int64(len(text)), Stamp: text}
		target, isLink := strings.CutPrefix(text, "-> ")
		switch {
		case text == removed && lower.lookup(name) == nil:
			continue
		case text == removed:
			c = sandbox.Change{Path: name, Deleted: true}
		case text == directory || text == emptied:
			c.Mode, c.Opaque = fs.ModeDir|0o755, text == emptied
		case isLink:
			c.Mode, c.Target = fs.ModeSymlink|0o777, target
		}
		changes = append(changes, c)
	}
	return changes
}

func (f files) open(_ context.Context, name string, limit int64) (io.ReadCloser, error) {
	text, ok := f[name]
	if !ok || text == removed || int64(len(text)) > limit {
		return nil, &guest.Error{Kind: guest.KindNotFound, Message: name}
	}
	return io.NopCloser(strings.NewReader(text)), nil
}

// setting is a task, with what its baseline shows.
type setting struct {
	verify string
	shell  []string
	hidden files
	// image is a layer on top of debian, start is what the task's files write, and verified what its verifier does.
	image, start, verified files
	report                 witness.Report
}

// rig is a setting with its Baseline.
type rig struct {
	setting
	task     Task
	layers   []string
	baseline *Baseline
}

func (s setting) build(t testing.TB) *rig {
	r := &rig{setting: s, layers: []string{writeLayer(t, debian), writeLayer(t, s.image)}}
	r.task = Task{
		Cwd: "/work", Path: strings.Split("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", ":"),
		Shell: s.shell, Verify: s.verify, Hidden: s.hidden, Text: s.verify,
	}
	if s.shell == nil {
		r.task.Shell = []string{"/bin/bash", "-c"}
	}
	for _, name := range slices.Sorted(maps.Keys(s.hidden)) {
		r.task.Text += "\n" + s.hidden[name]
	}
	changes := s.start.changes(r.layers)
	r.baseline = &Baseline{start: newChangeSet(changes), kept: worthKeeping(changes, r.task)}
	for _, name := range r.baseline.kept {
		r.baseline.start[name].content = []byte(s.start[name])
	}
	require.NoError(t, r.baseline.survey(r.layers, r.task))
	after := s.start.with(s.hidden).with(s.verified)
	require.NoError(t, r.baseline.learn(t.Context(), r.layers, r.task, s.report, after.changes(r.layers), after.open))
	return r
}

func (r *rig) planner(t testing.TB, state files, mayChange ...string) *planner {
	task := r.task
	task.MayChange = mayChange
	p, err := newPlanner(t.Context(), newVerifier(r.baseline, r.layers, task), state.changes(r.layers), state.open)
	require.NoError(t, err)
	return p
}

func (r *rig) plan(t testing.TB, edits files, mayChange ...string) *plan {
	decided, err := r.planner(t, r.start.with(edits), mayChange...).plan(t.Context(), func(string) bool { return true })
	require.NoError(t, err)
	return decided
}

// episode is a case of a table. Unless it says otherwise, each path that it edits is to be set aside.
type episode struct {
	edits files
	// kept are more edits, which the guard must leave alone.
	kept files
	// aside replaces the paths of edits as what is listed.
	aside []string
	// shown has parts of what the verifier is shown in place of the edits, and hides has what it must not be.
	shown, hides files
}

func (s setting) check(t *testing.T, episodes map[string]episode) {
	r := s.build(t)
	for name, e := range episodes {
		t.Run(name, func(t *testing.T) {
			edits := e.edits.with(e.kept)
			decided := r.plan(t, edits)
			if e.aside == nil {
				e.aside = slices.Collect(maps.Keys(e.edits))
			}
			require.ElementsMatch(t, e.aside, decided.setAside.sorted())
			steps := map[string]*step{}
			for _, s := range decided.steps {
				steps[s.path] = s
				if content, kept := e.kept[s.path]; kept {
					require.Equal(t, content, outcome(t, s), s.path)
				}
			}
			for name, part := range e.shown {
				require.Contains(t, outcome(t, steps[name]), part)
			}
			for name, part := range e.hides {
				require.NotContains(t, outcome(t, steps[name]), part)
			}
			for name := range r.plan(t, edits, e.aside...).setAside {
				marks := r.planner(t, nil).marks
				require.True(t, marks[name].has(reserved|hiddenAbove) || marks[parent(name)].has(reserved), "may_change does not lift %s", name)
			}
		})
	}
}

// outcome returns what a step leaves at its path.
func outcome(t *testing.T, s *step) string {
	require.NotNil(t, s)
	switch {
	case s.substitute != nil:
		return *s.substitute
	case s.was == nil:
		return removed
	case s.was.isDir():
		return directory
	case s.was.isLink():
		return "-> " + s.was.target
	}
	return newTree(newTemplate(nil), nil).read(s.was, maxTextBytes)
}

var none = []string{}

var shellTask = setting{
	verify: "bash /tests/test.sh",
	hidden: files{"/tests/test.sh": "./solve >out\ncurl localhost\ndiff out /tests/expected\n", "/tests/expected": "42\n"},
	start:  files{"/work/solve": "#!/bin/sh\n"},
}

var pytestTask = setting{
	verify: "python3 -m pytest /tests",
	hidden: files{"/tests/test_a.py": "import colorsys, requests, statistics\nfrom a import double\n"},
	start:  files{"/work/a.py": "def double(x): return x"},
	report: witness.Report{
		Imports:   strings.Fields("os json bdb pytest _pytest pygments org a"),
		TestFiles: []string{"/tests/test_a.py"},
	},
}
