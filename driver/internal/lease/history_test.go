package lease

import (
	"os"
	"strconv"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

// openHistory reads dir as a new driver would.
func openHistory(t *testing.T, dir string) *history {
	log := hclog.NewNullLogger()
	starts, err := readStarts(dir, log)
	require.NoError(t, err)
	return loadHistory(dir, &keyLog{dir: dir, log: log}, log, starts)
}

func runCommand(t *testing.T, h *history, s start, step int) {
	cmd, err := h.add(s)
	require.NoError(t, err)
	out := outcome{Result: &api.ExecResult{Step: step}}
	h.finish(cmd, out, h.saveOutcome(cmd, out))
}

func requireConflict(t *testing.T, err error, text string) {
	t.Helper()
	require.Equal(t, api.CodeConflict, api.CodeOf(err))
	require.ErrorContains(t, err, text)
}

func TestARepeatFindsItsCommandAfterARestartAndAfterAPause(t *testing.T) {
	dir := t.TempDir()
	h := openHistory(t, dir)
	done := start{ID: "done", Key: "key", Request: "a", Episode: "first"}
	runCommand(t, h, done, 7)
	_, err := h.add(start{ID: "running", Episode: "first"})
	require.NoError(t, err)

	snapshot, elsewhere := t.TempDir(), t.TempDir()
	paused := storedState{Episode: "first", StoppedAtWork: true, ResetKeys: []string{"reset"}, Snapshots: []keyedSnapshot{{"k", "r", "id"}}}
	var resumed storedState
	require.NoError(t, unpack(&resumed, elsewhere, snapshot), "a checkpoint has nothing to unpack")
	require.NoError(t, pack(paused, dir, snapshot))
	require.NoError(t, unpack(&resumed, elsewhere, snapshot))
	require.Equal(t, paused, resumed)

	for _, h := range []*history{h, openHistory(t, dir), openHistory(t, elsewhere)} {
		require.Equal(t, 7, h.lastStep())
		require.Equal(t, []*command{h.latest("running")}, h.unfinished())
		cmd, err := h.find(start{Key: "key", Request: "a", Episode: "second"})
		require.NoError(t, err)
		out, err := h.await(t.Context(), cmd)
		require.NoError(t, err)
		require.Equal(t, 7, out.Result.Step)

		_, err = h.find(start{ID: "done", Request: "b", Episode: "first"})
		requireConflict(t, err, "another command")
		cmd, err = h.find(start{ID: "done", Request: "b", Episode: "second"})
		require.NoError(t, err)
		require.Nil(t, cmd, "an id is free again in the next episode")
	}
}

func TestADroppedCommandNeverRunsAgain(t *testing.T) {
	dir := t.TempDir()
	h := openHistory(t, dir)
	runCommand(t, h, start{ID: "id", Key: "key", Request: "a", Episode: "e"}, 1)
	// These have no files, which keeps the test quick.
	for i := range rememberedCommands {
		h.finish(h.addLocked(start{Seq: h.next, ID: strconv.Itoa(i), Unnamed: true, Episode: "e"}), outcome{}, false)
	}
	for _, h := range []*history{h, openHistory(t, dir)} {
		require.Nil(t, h.latest("id"))
		for _, repeat := range []start{{Key: "key", Request: "a"}, {ID: "id", Request: "a", Episode: "e"}} {
			_, err := h.find(repeat)
			requireConflict(t, err, "no longer kept")
		}
	}
}

func TestACommandThatNeverBeganCanBeRepeated(t *testing.T) {
	dir := t.TempDir()
	h, s := openHistory(t, dir), start{Key: "key"}
	cmd, err := h.add(s)
	require.NoError(t, err)
	h.finish(cmd, outcome{Error: errNeverStarted}, false)

	require.NoError(t, os.RemoveAll(dir))
	_, err = h.add(s)
	require.ErrorContains(t, err, "cannot record")
	cmd, err = h.find(s)
	require.NoError(t, err)
	require.Nil(t, cmd)
	require.False(t, h.busy())
}

func TestOldKeysOfResetsMoveToTheLog(t *testing.T) {
	dir := t.TempDir()
	keys := &keyLog{dir: dir}
	var recent []string
	for i := range rememberedResets + 2 {
		recent = keys.noteReset(recent, strconv.Itoa(i))
	}
	require.Len(t, recent, rememberedResets)
	keys = &keyLog{dir: dir}
	for key, want := range map[string]bool{"0": true, "1": true, "2": true, "new": false, "": false} {
		repeated, err := keys.repeatsReset(recent, key)
		require.NoError(t, err)
		require.Equal(t, want, repeated, key)
	}
}
