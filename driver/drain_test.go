package driver_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, 2*time.Minute, 20*time.Millisecond)
}

// lease takes a lease whose /file holds its id, and releases it when the test ends.
func (r *rig) lease(t *testing.T, req api.LeaseRequest) string {
	t.Helper()
	lease, err := r.api.CreateLease(t.Context(), req)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.api.Release(context.Background(), lease.ID)) })
	require.NoError(t, r.api.WriteFile(t.Context(), lease.ID, "/file", strings.NewReader(lease.ID), api.WriteOptions{}))
	return lease.ID
}

func (r *rig) read(t *testing.T, id, path string) string {
	t.Helper()
	body, err := r.once.ReadFile(t.Context(), id, path)
	require.NoError(t, err)
	defer body.Close()
	text, err := io.ReadAll(body)
	require.NoError(t, err)
	return string(text)
}

// close begins to stop a slot, which then goes on with nobody waiting for it.
func (r *rig) close(t *testing.T, id string, grace time.Duration) {
	task, _ := r.node.Task(id)
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	if err := task.Stop(gone, syscall.SIGTERM, grace); err != nil {
		require.ErrorIs(t, err, context.Canceled)
	}
}

// upload starts to write /upload from a stream that cannot be sent twice, and returns once the lease has taken the call.
func (r *rig) upload(t *testing.T, id string) (finish func() error) {
	body, feed := io.Pipe()
	done := make(chan error, 1)
	go func() { done <- r.once.WriteFile(t.Context(), id, "/upload", body, api.WriteOptions{}) }()
	// This is more than the sockets on the way can hold.
	_, err := feed.Write(make([]byte, 48<<20))
	require.NoError(t, err)
	return func() error { feed.Close(); return <-done }
}

func (r *rig) requireDrained(t *testing.T, id, detail string) {
	t.Helper()
	view := r.view(t, id)
	require.Equal(t, []any{api.StateEnded, api.ReasonDrained, api.FaultPlatform}, []any{view.State, view.Reason, view.Fault})
	require.Contains(t, view.Detail, detail)
}

// breakStore makes every write to the store fail until mend is called.
func (r *rig) breakStore(t *testing.T) (mend func()) {
	spool := filepath.Join(r.config.Store, "tmp")
	require.NoError(t, os.RemoveAll(spool))
	return func() { require.NoError(t, os.MkdirAll(spool, 0o700)) }
}

func TestMoves(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()

	t.Run("many leases leave at once, and a stream reaches each whole", func(t *testing.T) {
		tasks, ids := r.addSlots(t, 5), []string{}
		for range 4 {
			ids = append(ids, r.lease(t, api.LeaseRequest{}))
		}
		r.stop(t, time.Hour, tasks...)
		defer r.stop(t, 0, r.addSlots(t, 4)...)
		for _, id := range ids {
			require.NoError(t, r.once.WriteFile(ctx, id, "/more", io.MultiReader(bytes.NewReader(make([]byte, 1<<20))), api.WriteOptions{}))
			require.Equal(t, id, r.read(t, id, "/file"))
			require.Len(t, r.read(t, id, "/more"), 1<<20)
		}
	})

	t.Run("an upload is waited for, and a narrowing meanwhile holds", func(t *testing.T) {
		online := func(spec *driver.TaskSpec) { spec.Config.Egress.Allow = []string{"a.test", "b.test"} }
		task, id := r.addSlots(t, 1, online)[0], r.lease(t, api.LeaseRequest{})
		finish := r.upload(t, id)
		r.close(t, task, time.Hour)
		narrowed, err := r.once.SetEgress(ctx, id, api.Egress{Allow: []string{"a.test"}})
		require.NoError(t, err)
		require.NoError(t, finish())
		r.stop(t, time.Hour, task)

		defer r.stop(t, 0, r.addSlots(t, 1, online)...)
		info, err := r.once.Stat(ctx, id, "/upload")
		require.NoError(t, err)
		require.EqualValues(t, 48<<20, info.Size)
		require.Equal(t, narrowed.Egress, r.view(t, id).Egress)
	})

	t.Run("an upload that outlasts the grace fails as ours, and leaves no file", func(t *testing.T) {
		task, id := r.addSlots(t, 1)[0], r.lease(t, api.LeaseRequest{})
		finish := r.upload(t, id)
		r.stop(t, 100*time.Millisecond, task)
		defer r.stop(t, 0, r.startSlots(t, 1)...)
		require.Equal(t, api.CodeUnavailable, api.CodeOf(finish()))
		_, err := r.once.Stat(ctx, id, "/upload")
		require.Equal(t, api.CodeNotFound, api.CodeOf(err))
	})

	t.Run("the next driver finishes a stop", func(t *testing.T) {
		task, id := r.addSlots(t, 1)[0], r.lease(t, api.LeaseRequest{})
		mend := r.breakStore(t)
		r.close(t, task, time.Hour)
		eventually(t, func(t *assert.CollectT) {
			records, _ := filepath.Glob(filepath.Join(r.config.StateDir, "tasks", "*.json"))
			require.Len(t, records, 1)
			text, _ := os.ReadFile(records[0])
			require.Contains(t, string(text), "grace")
		})
		require.Equal(t, id, r.read(t, id, "/file"))
		r.restart(t)
		mend()
		eventually(t, func(t *assert.CollectT) { require.True(t, r.view(t, id).Moving()) })
		r.stop(t, time.Hour, task)
		defer r.stop(t, 0, r.addSlots(t, 1)...)
		require.Equal(t, id, r.read(t, id, "/file"))
	})

	t.Run("a lease that cannot be saved ends", func(t *testing.T) {
		task, id := r.addSlots(t, 1)[0], r.lease(t, api.LeaseRequest{})
		defer r.breakStore(t)()
		r.stop(t, 100*time.Millisecond, task)
		r.requireDrained(t, id, "writing the snapshot to the store")

		task, id = r.addSlots(t, 1)[0], r.lease(t, api.LeaseRequest{})
		r.stop(t, 0, task)
		r.requireDrained(t, id, "no time")
	})

	t.Run("a move waits for Consul", func(t *testing.T) {
		task, id := r.addSlots(t, 1)[0], r.lease(t, api.LeaseRequest{})
		r.consul.Stop()
		r.close(t, task, time.Hour)
		require.Equal(t, id, r.read(t, id, "/file"))
		r.consul.Start()
		r.stop(t, time.Hour, task)
		defer r.stop(t, 0, r.addSlots(t, 1)...)
		require.Equal(t, id, r.read(t, id, "/file"))
	})
}

func TestMovingLeasesWithNoRoom(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, func(c *allocator.Config) { c.MoveWait = 200 * time.Millisecond }), t.Context()
	tasks := r.addSlots(t, 5)
	forgotten, pausing := r.lease(t, api.LeaseRequest{}), r.lease(t, api.LeaseRequest{OnExpiry: api.OnExpiryPause})
	held, fixed, misfit := r.lease(t, api.LeaseRequest{}), r.lease(t, api.LeaseRequest{FixedTTL: true}), r.lease(t, api.LeaseRequest{})
	r.stop(t, time.Hour, tasks...)
	renew := func(id string, ttl time.Duration) api.Lease {
		lease, err := r.once.Renew(ctx, id, api.RenewRequest{TTLSeconds: api.Seconds(ttl)})
		require.NoError(t, err)
		return lease
	}

	moving := r.view(t, forgotten)
	require.Equal(t, []any{true, api.Fault(""), ""}, []any{moving.Moving(), moving.Fault, moving.Node})
	require.WithinDuration(t, time.Now().Add(api.DefaultTTL), moving.ExpiresAt, api.DefaultTTL/2)
	require.Equal(t, moving, r.view(t, forgotten), "a read changes nothing")
	_, err := r.once.Stat(ctx, forgotten, "/file")
	refusal, _ := errors.AsType[*api.Error](err)
	require.Equal(t, []any{api.CodeNoCapacity, true, api.FaultPlatform}, []any{refusal.Code, refusal.Retryable, refusal.Fault})

	for _, id := range []string{forgotten, pausing} {
		renew(id, time.Second)
	}
	eventually(t, func(t *assert.CollectT) {
		require.Equal(t, api.ReasonExpired, r.view(t, forgotten).Reason)
		paused := r.view(t, pausing)
		require.Equal(t, []any{api.StatePaused, api.Reason(""), time.Time{}}, []any{paused.State, paused.Reason, paused.ExpiresAt})
	})
	_, err = r.once.Pause(ctx, held, api.PauseRequest{})
	require.NoError(t, err)
	deadline := renew(fixed, 10*time.Hour).ExpiresAt
	require.WithinDuration(t, time.Now().Add(10*time.Hour), deadline, time.Hour)

	tasks = r.addSlots(t, 1)
	for _, id := range []string{held, pausing} {
		_, err = r.once.Stat(ctx, id, "/file")
		require.Equal(t, api.CodeConflict, api.CodeOf(err), "only a resume ends the holder's own pause")
	}
	require.Equal(t, fixed, r.read(t, fixed, "/file"))
	require.WithinDuration(t, deadline, r.view(t, fixed).ExpiresAt, time.Hour)
	require.NoError(t, r.once.Release(ctx, fixed))
	r.awaitLeased(t, 1, 0)
	require.Equal(t, api.StateRunning, renew(misfit, time.Hour).State)

	r.stop(t, time.Hour, tasks...)
	r.addSlots(t, 1, func(spec *driver.TaskSpec) { spec.MemoryMB *= 2 })
	require.True(t, renew(misfit, time.Hour).Moving())
	_, err = r.once.Stat(ctx, misfit, "/file")
	require.Equal(t, api.CodeLeaseEnded, api.CodeOf(err))
	r.requireDrained(t, misfit, "no other can take it")
}

func TestANodeRefusesAnotherStore(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 2)
	id, shared := r.lease(t, api.LeaseRequest{}), r.config.Store

	r.config.Store = t.TempDir()
	r.restart(t)
	_, err := r.node.Start(ctx, slotSpec(t, 2))
	require.ErrorIs(t, err, ledger.ErrOtherStore)
	require.ErrorContains(t, err, shared)
	_, err = r.api.CreateLease(ctx, api.LeaseRequest{WaitSeconds: new(0.0)})
	require.Equal(t, api.CodeNoCapacity, api.CodeOf(err))
	_, err = r.api.Stat(ctx, id, "/file")
	require.NoError(t, err)

	changed, _ := r.node.StoreError()
	require.NoError(t, os.CopyFS(filepath.Join(r.config.Store, "marks"), os.DirFS(filepath.Join(shared, "marks"))))
	<-changed
	_, err = r.node.StoreError()
	require.NoError(t, err)
}
