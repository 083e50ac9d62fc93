package rollout

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

// durablePoll is how often a snapshot that is kept is asked whether the store has it.
const durablePoll = 100 * time.Millisecond

// failureSnapshot is the snapshot of an episode as its steps left it, or the reason why taking it failed.
type failureSnapshot struct {
	id  string
	err error
}

// takeFailureSnapshot does not wait for the store, since the snapshot is deleted unless the episode fails.
func (e *episode) takeFailureSnapshot(ctx context.Context) {
	ctx, cancel := context.WithTimeoutCause(ctx, grantLimit, errStalled)
	defer cancel()
	snapshot, err := e.client.CreateSnapshot(ctx, e.lease, api.SnapshotRequest{Async: true})
	e.failureSnapshot = failureSnapshot{id: snapshot.ID, err: err}
}

// settleFailureSnapshot returns the id of the snapshot if v is a failure, and deletes it otherwise.
// The error says why a failure has none.
func (r *run) settleFailureSnapshot(ctx context.Context, e *episode, v verdict) (string, error) {
	k := e.failureSnapshot
	if k.id != "" && v.failed() {
		k.err = r.awaitDurable(ctx, k.id)
		if k.err == nil {
			return k.id, nil
		}
	}
	deleted := k == failureSnapshot{} || cleanUp(ctx, func(ctx context.Context) error {
		if k.id != "" {
			return r.Client.DeleteSnapshot(ctx, k.id)
		}
		taken, err := r.Client.Snapshots(ctx, e.lease) // only the reply may have been lost
		for _, snapshot := range taken {
			err = errors.Join(err, r.Client.DeleteSnapshot(ctx, snapshot.ID))
		}
		return err
	})
	if !deleted {
		r.notice("a snapshot of lease %s may be left until it expires", e.lease)
	}
	switch {
	case !v.failed():
		return "", nil
	case k.err != nil:
		return "", k.err
	default:
		return "", errors.New("the sandbox did not outlive the steps")
	}
}

// awaitDurable returns an error only if the snapshot is known to be lost. A slow upload goes on after it returns.
func (r *run) awaitDurable(ctx context.Context, id string) error {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	for {
		snapshot, err := r.Client.Snapshot(ctx, id)
		if api.CodeOf(err) == api.CodeNotFound {
			return fmt.Errorf("the snapshot did not reach the store: %w", err)
		}
		if snapshot.Durable || clock.Sleep(ctx, durablePoll) != nil {
			return nil
		}
	}
}
