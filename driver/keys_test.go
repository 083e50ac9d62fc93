package driver_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

// missing is a program that the rig's empty root lacks. To try it is a command like any other.
var missing = api.Program{Argv: []string{"missing"}}

func requireConflict(t *testing.T, err error, text string) {
	t.Helper()
	require.Equal(t, api.CodeConflict, api.CodeOf(err), "%v", err)
	require.ErrorContains(t, err, text)
}

func TestARepeatNeverActsAgain(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 1)
	id := r.lease(t, api.LeaseRequest{})
	// One key serves every kind of call, each of which has its own.
	keyed := api.WithIdempotencyKey(ctx, "key")
	exec := func(ctx context.Context, req api.ExecRequest) error {
		_, err := r.api.Exec(ctx, id, req)
		return err
	}
	named := api.ExecRequest{Program: api.Program{ID: "first", Argv: missing.Argv}}

	_, err := r.api.Reset(keyed, id, api.ResetRequest{})
	require.NoError(t, err)
	for range 64 {
		_, err := r.api.Reset(ctx, id, api.ResetRequest{})
		require.NoError(t, err)
	}
	snapshot, err := r.api.CreateSnapshot(keyed, id, api.SnapshotRequest{})
	require.NoError(t, err)
	require.NoError(t, r.api.DeleteSnapshot(ctx, snapshot.ID))
	process, err := r.api.StartProcess(keyed, id, api.ProcessRequest{Program: missing})
	require.NoError(t, err)
	again, err := r.api.StartProcess(keyed, id, api.ProcessRequest{Program: missing})
	require.NoError(t, err)
	require.Equal(t, process.ID, again.ID)
	require.NoError(t, r.api.KillProcess(ctx, id, process.ID))
	require.NoError(t, exec(keyed, api.ExecRequest{Program: missing}))
	require.NoError(t, exec(ctx, named))
	for range 1030 {
		require.NoError(t, exec(ctx, api.ExecRequest{Program: missing}))
	}

	check := func(t *testing.T) {
		t.Run("command", func(t *testing.T) {
			requireConflict(t, exec(keyed, api.ExecRequest{Program: missing}), "no longer kept")
			requireConflict(t, exec(keyed, api.ExecRequest{Program: api.Program{Command: "other"}}), "another command")
		})
		t.Run("id", func(t *testing.T) { requireConflict(t, exec(ctx, named), "no longer kept") })
		t.Run("process", func(t *testing.T) {
			_, err := r.api.StartProcess(keyed, id, api.ProcessRequest{Program: missing})
			requireConflict(t, err, "no longer kept")
			_, err = r.api.StartProcess(keyed, id, api.ProcessRequest{Program: api.Program{Command: "other"}})
			requireConflict(t, err, "another process")
		})
		t.Run("snapshot", func(t *testing.T) {
			_, err := r.api.CreateSnapshot(keyed, id, api.SnapshotRequest{})
			requireConflict(t, err, "no longer kept")
		})
		t.Run("reset", func(t *testing.T) {
			step := r.view(t, id).Step
			view, err := r.api.Reset(keyed, id, api.ResetRequest{})
			require.NoError(t, err)
			require.Equal(t, step, view.Step)
		})
	}
	t.Run("at first", check)
	r.restart(t)
	require.NoError(t, exec(ctx, api.ExecRequest{Program: missing}))
	t.Run("after a restart", check)
	_, err = r.api.Pause(ctx, id, api.PauseRequest{})
	require.NoError(t, err)
	_, err = r.api.Resume(ctx, id, api.ResumeRequest{})
	require.NoError(t, err)
	t.Run("after a pause", check)

	_, err = r.api.Reset(ctx, id, api.ResetRequest{})
	require.NoError(t, err)
	require.NoError(t, exec(ctx, named), "an id is free again in the next episode")
	requireConflict(t, exec(keyed, api.ExecRequest{Program: missing}), "no longer kept")
}

func TestALeaseTakesNoKeyPastItsLimit(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 1)
	id := r.lease(t, api.LeaseRequest{})
	keyed := api.WithIdempotencyKey(ctx, "key")
	first, err := r.api.Exec(keyed, id, api.ExecRequest{Program: missing})
	require.NoError(t, err)

	// This is also how a file of version 1 must always read. It ends in a record that a crash has torn.
	r.shutDown(t)
	keys := []byte("PDKKEYS\x01")
	for i := range uint64(api.MaxKeys) {
		keys = binary.BigEndian.AppendUint64(append(keys, make([]byte, 8)...), i)
		keys = append(keys, "request."...)
	}
	require.NoError(t, os.WriteFile(filepath.Join(r.stateFiles(t, "leases/*")[0], "keys"), append(keys, "torn"...), 0o600))
	r.startUp(t, hclog.NewNullLogger())

	_, err = r.api.Exec(ctx, id, api.ExecRequest{Program: missing})
	requireConflict(t, err, fmt.Sprint(api.MaxKeys))
	_, err = r.api.Reset(ctx, id, api.ResetRequest{})
	requireConflict(t, err, fmt.Sprint(api.MaxKeys))
	repeat, err := r.api.Exec(keyed, id, api.ExecRequest{Program: missing})
	require.NoError(t, err)
	require.Equal(t, first, repeat)
	_, err = r.api.Pause(ctx, id, api.PauseRequest{})
	require.NoError(t, err)
}
