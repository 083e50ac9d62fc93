package agent_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

// starve leaves a gVisor sandbox so many microseconds of CPU in each tenth of a second, until the test ends.
func (b *box) starve(quota string) {
	var file string
	err := filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && filepath.Base(filepath.Dir(path)) == b.id && (entry.Name() == "cpu.max" || entry.Name() == "cpu.cfs_quota_us") {
			file = path
			return fs.SkipAll
		}
		return nil // other tests' cgroups come and go
	})
	require.NoError(b.t, err)
	before, err := os.ReadFile(file)
	require.NoError(b.t, err)
	require.NoError(b.t, os.WriteFile(file, []byte(quota), 0))
	b.t.Cleanup(func() { require.NoError(b.t, os.WriteFile(file, before, 0)) })
}

func TestOutputThatPassesThroughAChildIsKept(t *testing.T) {
	// The second child is at work for longer than one that sleeps is waited for.
	const slow = `python3 -c 'import sys, time
while time.process_time() < 0.15: pass
print(sys.stdin.read(), end="")'`
	everywhere(t, func(t *testing.T, b *box) {
		for _, session := range []string{"", "s"} {
			for _, child := range []string{"tee /tmp/log", slow} {
				result := b.run(guest.Command{Session: session, Script: "exec > >(" + child + ") 2>&1; echo PASSED"})
				require.Equal(t, guest.Result{Stdout: []byte("PASSED\n")}, result, "%s %s", session, child)
			}
		}
	})
}

func TestStarvedChildGetsToPassOnTheOutput(t *testing.T) {
	b := inGVisor(t)
	b.starve("10000")
	for range 3 {
		result := b.run(script("exec > >(sort | tee /tmp/log) 2>&1; echo PASSED"))
		require.Equal(t, guest.Result{Stdout: []byte("PASSED\n")}, result)
	}
}

func TestChildThatIsLeftAtWorkTruncates(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		for _, session := range []string{"", "s"} {
			result := b.run(guest.Command{Session: session, Script: "sleep 900 & echo started"})
			require.Equal(t, guest.Result{Stdout: []byte("started\n")}, result)
			result = b.run(guest.Command{Session: session, Script: "while :; do :; done & echo started"})
			require.Equal(t, guest.Result{Stdout: []byte("started\n"), Truncated: true}, result)
			require.NoError(t, b.KillAll(b.ctx))
		}
	})
}

func TestBackpressureDoesNotCutOffAChild(t *testing.T) {
	// The output is more than the agent and its pipe take without a reader, and all of it is with dd at the exit.
	everywhere(t, func(t *testing.T, b *box) {
		id := b.start(guest.Command{Script: "exec > >(dd bs=4M iflag=fullblock status=none); head -c 1400K /dev/zero", Backpressure: true})
		_, err := b.Wait(b.ctx, id, 0)
		require.NoError(t, err)
		out, _ := b.follow(id, 0)
		require.Equal(t, 1400<<10, strings.Count(out, "\x00"))
	})
}
