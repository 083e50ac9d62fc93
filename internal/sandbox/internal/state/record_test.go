package state_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

// A torn record marks a sandbox as half-made, so one of another release must never pass for torn.
func TestLoadRecordTellsTornFromForeign(t *testing.T) {
	type record struct{ Root string }
	dir := t.TempDir()
	load := func(text string) (record, error) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, state.RecordFile), []byte(text), 0o600))
		return state.LoadRecord[record](dir, 1)
	}

	_, err := state.LoadRecord[record](dir, 1)
	require.ErrorIs(t, err, state.ErrTorn)
	const whole = `{"version":1,"cgroup":{},"root":"r"}`
	for n := range len(whole) {
		_, err := load(whole[:n])
		require.ErrorIs(t, err, state.ErrTorn, whole[:n])
	}
	rec, err := load(whole)
	require.NoError(t, err)
	require.Equal(t, record{Root: "r"}, rec)

	for _, text := range []string{`{"version":2,"cgroup":{}}`, `{"version":1}`, `{"version":1,"cgroup":{},"root":7}`, `[]`} {
		_, err := load(text)
		require.ErrorContains(t, err, "use the release that wrote it", text)
	}
}
