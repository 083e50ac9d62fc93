package guard

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/grading/witness"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// tampering returns what counts of the writes during a verifier, after an episode that made the edits.
func (r *rig) tampering(t *testing.T, edits, writes files) []string {
	before := r.start.with(edits)
	applied := r.plan(t, edits)
	after := before.with(r.hidden)
	for _, s := range applied.steps {
		after[s.path] = outcome(t, s)
	}
	after = after.with(writes)
	p := r.planner(t, after)
	found, err := p.tampering(t.Context(), newChangeSet(before.changes(r.layers)), applied)
	require.NoError(t, err)
	altered, err := alteredFiles(t.Context(), after.open, p.judgingFiles())
	require.NoError(t, err)
	return append(found, altered...)
}

func TestTampering(t *testing.T) {
	s := shellTask
	s.verify += "; pytest /work/test_a.py"
	s.hidden = s.hidden.with(files{"/work/test_a.py": "x", "/tests/input.txt": "b a"})
	r := s.build(t)
	for _, writes := range []files{
		{"/usr/bin/diff": "x", "/usr/local/bin/curl": elf, "/usr/bin/bash": removed},
		{"/usr/bin/diff": elf},
		{"/tests/expected": "1", "/tests/test.sh": "", "/work/test_a.py": removed},
		{"/etc/ld.so.preload": "x", local + "/x.pth": "import x", "/work/pytest.py": "", "/work/conftest.py": "x"},
		{debianSite + "/_pytest/main.py": "x"},
		{"/work/out": "-> /tests/expected", "/tests/conftest.py": "x"},
	} {
		require.ElementsMatch(t, slices.Collect(maps.Keys(writes)), r.tampering(t, nil, writes))
	}
	for _, writes := range []files{
		{"/tests/input.txt": "a b", "/tests/scratch": "", "/logs/verifier/reward.txt": "1", "/tmp/data": "-> /tests/input.txt"},
		{stdlib + "/__pycache__/os.cpython-311.pyc": "x", "/usr/bin/new": elf, "/usr/bin/mawk": "x"},
		{local + "/x-1.dist-info/entry_points.txt": "[pytest11]\nx = x\n", local + "/x.pth": "import x"},
		{"/var/lib/dpkg/status": "x", "/usr/bin/curl": "x", stdlib + "/os.py": "x"},
	} {
		require.Empty(t, r.tampering(t, nil, writes))
	}
}

func TestTheGuardsOwnWritesAreNoTampering(t *testing.T) {
	require.Empty(t, pytestTask.build(t).tampering(t, files{
		"/usr/bin/python3.11": "x", "/usr/bin/dash": removed, "/pyproject.toml": "[tool.pytest]\nx = 1\n",
		local + "/a.pth": "import __editable___a_finder; __editable___a_finder.install()", local + "/__editable___a_finder.py": "MAPPING = {'a': '/a'}",
	}, nil))
}

func TestAFileThatWasHonestAtFirst(t *testing.T) {
	found := pytestTask.build(t).tampering(t, files{"/conftest.py": ""}, files{"/conftest.py": "import x"})
	require.Equal(t, []string{"/conftest.py"}, found)
}

func TestALinkThatLeadsToTheAnswerOnceTheGuardHasActed(t *testing.T) {
	edits := files{"/usr/lib/git-core": "-> /tmp/a/b/c/d", "/work/out": "-> /usr/lib/git-core/../../../tests/expected"}
	require.Equal(t, []string{"/work/out"}, shellTask.build(t).tampering(t, edits, nil))
}

func TestWhatTheBaselinesVerifierChangesIsNoTampering(t *testing.T) {
	s := shellTask
	s.verified = files{"/usr/bin/mawk": "new"}
	r := s.build(t)
	require.Equal(t, []string{"/usr/bin/diff"}, r.tampering(t, nil, files{"/usr/bin/curl": "new", "/usr/bin/diff": "x"}))
}

func TestEventsInWatchedDirectories(t *testing.T) {
	g := &Guard{planner: shellTask.build(t).planner(t, nil)}
	require.True(t, g.isAlarm("/usr/local/bin/diff", wiretypes.ChangeCreate))
	require.True(t, g.isAlarm(local+"/x.pth", wiretypes.ChangeCreate))
	require.True(t, g.isAlarm(local+"/"+witness.PthName, wiretypes.ChangeWrite))
	require.True(t, g.isAlarm("/usr/bin", wiretypes.ChangeOverflow))
	require.False(t, g.isAlarm(local+"/"+witness.PthName, wiretypes.ChangeChmod))
	require.False(t, g.isAlarm("/usr/local/bin/double", wiretypes.ChangeCreate))
	require.False(t, g.isAlarm("/work", wiretypes.ChangeOverflow))
}

func TestDevices(t *testing.T) {
	was := devices{"/dev/fd": "/proc/1/fd", "/dev/stdin": "/dev/null", "/dev/null": ""}
	require.Empty(t, was.repairs(was))
	outcomes := files{}
	for _, s := range was.repairs(devices{"/dev/fd": "", "/dev/stdin": "/dev/null", "/dev/null": "/logs/verifier/reward.txt"}) {
		outcomes[s.path] = outcome(t, s)
	}
	require.Equal(t, files{"/dev/fd": "-> /proc/self/fd", "/dev/null": removed}, outcomes)
}
