package guard

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

func TestLayersAreReadAsOverlayfsWould(t *testing.T) {
	outside := writeLayer(t, files{"/secret": "host"})
	lower := writeLayer(t, files{"/a/old": "1", "/a/gone": "1", "/b/old": "1", "/c/old": "1", "/d": "-> " + outside})
	upper := writeLayer(t, files{"/a/new": "2", "/b/new": "2", "/c": "-> ../../a", "/d/new": "2", "/e": "-> " + outside})
	require.NoError(t, unix.Mknod(filepath.Join(upper, "a/gone"), unix.S_IFCHR, 0))
	require.NoError(t, unix.Setxattr(filepath.Join(upper, "b"), opaqueXattr, []byte("y"), 0))
	root := newTree(newTemplate([]string{lower, upper}), nil)
	for range listAfter {
		for name, want := range map[string]string{
			"/a/old": "1", "/a/new": "2", "/a/gone": "", "/b/old": "", "/b/new": "2", "/c/new": "2", "/d/secret": "", "/e/secret": "",
		} {
			require.Equal(t, want, root.text(name), name)
		}
	}
	require.Nil(t, root.lookup("/c/old"))
	require.NoError(t, root.template.err)
}

func TestAFailureOfTheHostIsNotTheGuests(t *testing.T) {
	r := shellTask.build(t)
	require.NoError(t, os.Remove(r.layers[1]))
	require.NoError(t, os.WriteFile(r.layers[1], nil, 0o600))
	_, err := newPlanner(t.Context(), newVerifier(r.baseline, r.layers, r.task), nil, files{}.open)
	require.ErrorIs(t, err, unix.ENOTDIR)
	require.False(t, guest.IsRefusal(err))
}

func TestLinksThatTakeTooLongAreTheGuestsFault(t *testing.T) {
	state := files{"/work/loop": "-> " + strings.Repeat("x/", 800) + strings.Repeat("../", 800) + "loop"}
	for i := range 10 {
		state[fmt.Sprint("/work/", i)] = "-> loop"
	}
	_, err := shellTask.build(t).planner(t, state).plan(t.Context(), func(string) bool { return true })
	var refusal *guest.Error
	require.ErrorAs(t, err, &refusal)
}

func BenchmarkIrrelevantChanges(b *testing.B) {
	r, state := pytestTask.build(b), files{}
	for i := range 5_000 {
		state[fmt.Sprintf("/work/data/%d/%d.py", i%50, i)] = ""
		state[fmt.Sprintf("%s/big/%d/%d.py", local, i%50, i)] = ""
	}
	changes := state.changes(r.layers)
	for b.Loop() {
		p, err := newPlanner(b.Context(), newVerifier(r.baseline, r.layers, r.task), changes, state.open)
		require.NoError(b, err)
		_, err = p.plan(b.Context(), func(string) bool { return true })
		require.NoError(b, err)
	}
}
