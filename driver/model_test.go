package driver_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
)

// model is what a lease should be: its state, its one file, and what a reset makes of that file.
type model struct {
	id          string
	state       api.State
	file, start string
	step        int
	// moving says that Nomad has stopped its slot, and no call has come since.
	moving bool
}

// wants returns the code of a call that needs the lease's sandbox.
func (m *model) wants() api.Code {
	return map[api.State]api.Code{api.StatePaused: api.CodeConflict, api.StateEnded: api.CodeLeaseEnded}[m.state]
}

// TestLeasesFollowTheirModel makes random calls on a few leases, with restarts of the driver and new
// versions of the job between them.
func TestLeasesFollowTheirModel(t *testing.T) {
	t.Parallel()
	const slots = 3
	r, ctx, random := newRig(t), t.Context(), rand.New(rand.NewPCG(5, 7))
	tasks := r.addSlots(t, slots)
	c := r.api
	var leases []*model
	var saved []model // id is a snapshot's
	running := func() (n int) {
		for _, m := range leases {
			if m.state == api.StateRunning {
				n++
			}
		}
		return n
	}
	// did checks a call's error against the model, and says whether the call took effect.
	did := func(m *model, err error) bool {
		require.Equal(t, m.wants(), api.CodeOf(err), "%v", err)
		if m.wants() == "" {
			require.NoError(t, err)
		}
		return err == nil
	}
	calls := []func(m *model){
		func(m *model) {
			text := fmt.Sprint(random.Int())
			if did(m, c.WriteFile(ctx, m.id, "/file", strings.NewReader(text), api.WriteOptions{})) {
				m.file = text
			}
		},
		func(m *model) {
			result, err := c.Exec(ctx, m.id, api.ExecRequest{Program: api.Program{Argv: []string{"missing"}}})
			if did(m, err) {
				m.step++
				require.Equal(t, []int{127, m.step}, []int{*result.ExitCode, result.Step})
			}
		},
		func(m *model) {
			req, file := api.ResetRequest{}, m.start
			if len(saved) > 0 && random.IntN(2) == 0 {
				to := saved[random.IntN(len(saved))]
				req.Snapshot, file = to.id, to.file
			}
			if _, err := c.Reset(ctx, m.id, req); did(m, err) {
				m.file, m.step = file, m.step+1
			}
		},
		func(m *model) {
			if snapshot, err := c.CreateSnapshot(ctx, m.id, api.SnapshotRequest{Async: random.IntN(2) == 0}); did(m, err) {
				saved = append(saved, model{id: snapshot.ID, file: m.file})
			}
		},
		func(m *model) {
			if running() == slots {
				return
			}
			if group, err := c.Fork(ctx, m.id, api.ForkRequest{Count: 1}); did(m, err) {
				leases = append(leases, &model{id: group.Leases[0].ID, state: api.StateRunning, file: m.file, start: m.file})
			}
		},
		func(m *model) {
			if m.state != api.StatePaused {
				if _, err := c.Pause(ctx, m.id, api.PauseRequest{}); did(m, err) {
					m.state = api.StatePaused
				}
			} else if running() < slots {
				_, err := c.Resume(ctx, m.id, api.ResumeRequest{})
				require.NoError(t, err)
				m.state = api.StateRunning
			}
		},
		func(m *model) {
			if random.IntN(2) == 0 {
				require.NoError(t, c.Release(ctx, m.id))
				m.state = api.StateEnded
			} else {
				r.restart(t)
			}
		},
		func(*model) {
			r.stop(t, time.Hour, tasks...)
			tasks = r.addSlots(t, slots)
			for _, m := range leases {
				if m.moving = m.state == api.StateRunning; m.moving {
					require.True(t, r.view(t, m.id).Moving())
				}
			}
		},
	}

	for range 80 {
		if running() == 0 {
			lease, err := c.CreateLease(ctx, api.LeaseRequest{Checkpoint: random.IntN(2) == 0})
			require.NoError(t, err)
			leases = append(leases, &model{id: lease.ID, state: api.StateRunning})
		}
		m := leases[len(leases)-1-random.IntN(min(len(leases), 3))]
		calls[random.IntN(len(calls))](m)

		view, err := c.Lease(ctx, m.id)
		require.NoError(t, err)
		if m.moving && view.Moving() {
			view.State = api.StateRunning
		}
		require.Equal(t, []any{m.state, m.step, []string{}}, []any{view.State, view.Step, view.Disturbed})
		if m.moving && random.IntN(2) == 0 { // leave the first call to another kind
			continue
		}
		if body, err := c.ReadFile(ctx, m.id, "/file"); m.state == api.StateRunning && m.file == "" {
			require.Equal(t, api.CodeNotFound, api.CodeOf(err))
		} else if did(m, err) {
			file, err := io.ReadAll(body)
			require.NoError(t, err)
			require.NoError(t, body.Close())
			require.Equal(t, m.file, string(file))
		}
		placed := 0
		for _, other := range leases {
			if other.moving = other.moving && r.view(t, other.id).Moving(); other.state == api.StateRunning && !other.moving {
				placed++
			}
		}
		r.awaitLeased(t, slots, placed)
	}

	// A later release's state is left alone, since a downgrade must lose nothing.
	require.NoError(t, r.node.Close())
	r.node = nil
	later := filepath.Join(r.config.StateDir, "tasks", "later.json")
	require.NoError(t, os.WriteFile(later, []byte(`{"version": 999}`), 0o600))
	_, err := driver.Open(r.config, hclog.NewNullLogger())
	require.ErrorContains(t, err, "later release")
	require.FileExists(t, later)
}

func TestRollbackIsNeverSilentAndNeverReopensEgress(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	spec := slotSpec(t, 0)
	spec.Config.Egress.Allow = []string{"a.test", "mirror.test"}
	_, err := r.node.Start(ctx, spec)
	require.NoError(t, err)
	r.awaitLeased(t, 1, 0)
	lease, err := r.api.CreateLease(ctx, api.LeaseRequest{Checkpoint: true})
	require.NoError(t, err)
	narrowed, err := r.api.SetEgress(ctx, lease.ID, api.Egress{Allow: []string{"a.test"}})
	require.NoError(t, err)

	record, err := r.ledger.Leases.Get(ctx, lease.ID)
	require.NoError(t, err)
	require.NoError(t, r.ledger.Sweeper(nil).LoseNode(ctx, record.NodeID))
	resumed, err := r.api.Resume(ctx, lease.ID, api.ResumeRequest{})
	require.NoError(t, err)
	require.Equal(t, narrowed.Egress, resumed.Egress)

	// A resume that is only the repeat of one from before a rollback must not pass over it.
	resume := func(key string) error {
		_, err := r.once.Resume(api.WithIdempotencyKey(ctx, key), lease.ID, api.ResumeRequest{})
		return err
	}
	_, err = r.api.Pause(ctx, lease.ID, api.PauseRequest{})
	require.NoError(t, err)
	require.NoError(t, resume("first"))
	require.NoError(t, r.ledger.Sweeper(nil).LoseNode(ctx, record.NodeID))
	require.Equal(t, api.CodeRolledBack, api.CodeOf(resume("first")))
	require.NoError(t, resume("second"))
}

func TestFollowedProcessIsCheckpointed(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 1)
	lease, err := r.api.CreateLease(ctx, api.LeaseRequest{Checkpoint: true})
	require.NoError(t, err)
	process, err := r.api.StartProcess(ctx, lease.ID, api.ProcessRequest{Program: api.Program{Argv: []string{"missing"}}})
	require.NoError(t, err)
	_, err = r.api.Output(ctx, lease.ID, process.ID, api.Offsets{}, func(api.OutputEvent) error { return nil })
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		record, err := r.ledger.Leases.Get(ctx, lease.ID)
		return err == nil && record.Saved != nil
	}, time.Minute, 20*time.Millisecond)
}
