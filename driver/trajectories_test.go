package driver_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

func TestATrajectoryIsWholeAcrossARestart(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 1)
	id := r.lease(t, api.LeaseRequest{})
	for range 2 { // the second is a repeat, which the next driver knows
		_, err := r.api.Exec(ctx, id, api.ExecRequest{Program: api.Program{ID: "once", Argv: []string{"/missing"}}})
		require.NoError(t, err)
		r.restart(t)
	}
	_, err := r.api.Exec(ctx, id, api.ExecRequest{Program: api.Program{Argv: []string{"/missing"}}})
	require.NoError(t, err)
	require.NoError(t, r.api.Release(ctx, id))

	blobs, err := store.Open(ctx, r.config.Store)
	require.NoError(t, err)
	defer blobs.Close()
	eventually(t, func(t *assert.CollectT) {
		var lines bytes.Buffer
		require.NoError(t, trajectory.Archive{Store: blobs}.Copy(ctx, &lines, api.DefaultTenant, id, nil))
		records, err := api.ReadTrajectory(&lines)
		require.NoError(t, err)
		var kinds []api.RecordKind
		for i, record := range records {
			require.Equal(t, []int{1, i + 1, 0}, []int{int(record.Epoch), record.Seq, record.Dropped})
			kinds = append(kinds, record.Kind)
		}
		require.Equal(t, []api.RecordKind{"start", "write", "command", "result", "command", "result", "state"}, kinds)
		require.Equal(t, 2, records[5].Result.Step)
	})
}
