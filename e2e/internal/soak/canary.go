package soak

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// canary is a lease that is held through the faults, with a file and a process in it.
type canary struct {
	id, word string
	// lost says that its end has been accounted for.
	lost bool
}

// tendCanaries checks each canary, and sees to it that every node has one.
func (r *run) tendCanaries(ctx context.Context) (err error) {
	var surplus []string
	defer func() {
		for _, id := range surplus {
			err = errors.Join(err, r.client.Release(ctx, id))
		}
	}()
	for node, bird := range r.canaries {
		if r.checkCanary(ctx, bird); !bird.lost {
			lease, err := r.client.Lease(ctx, bird.id)
			if err != nil {
				return err
			}
			if lease.Node == node {
				continue
			}
			r.note(func(report *Report) { report.MovedCanaries++ })
			surplus = append(surplus, bird.id)
		}
		delete(r.canaries, node)
	}
	// A lease cannot ask for a node. Holding on to those that land elsewhere leaves the next no choice.
	for len(r.canaries) < nodes {
		lease, err := r.client.CreateLease(ctx, api.LeaseRequest{TTLSeconds: api.Seconds(time.Hour), WaitSeconds: api.Seconds(patience)})
		if err != nil {
			return fmt.Errorf("lease a canary: %w", err)
		}
		if r.canaries[lease.Node] != nil {
			surplus = append(surplus, lease.ID)
			continue
		}
		bird := &canary{id: lease.ID, word: rand.Text()}
		if err := r.sh(ctx, bird.id, "echo "+bird.word+" >/word; sleep infinity >/dev/null 2>&1 & echo $! >/pid"); err != nil {
			return fmt.Errorf("start a canary: %w", err)
		}
		r.canaries[lease.Node] = bird
	}
	return nil
}

func (r *run) checkCanary(ctx context.Context, bird *canary) {
	if bird.lost {
		return
	}
	err := r.sh(ctx, bird.id, `[ "$(</word)" = `+bird.word+` ] && [ "$(</proc/$(</pid)/comm)" = sleep ]`)
	if err != nil && ctx.Err() == nil {
		bird.lost = true
		r.fail("the canary %s did not survive: %v", bird.id, err)
		_ = r.client.Release(ctx, bird.id) // the check for leftovers would tell
	}
}

func (r *run) releaseCanaries(ctx context.Context) error {
	for _, bird := range r.canaries {
		if err := r.client.Release(ctx, bird.id); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) sh(ctx context.Context, lease, command string) error {
	req := api.ExecRequest{Program: api.Program{Command: command}}
	result, err := r.client.Exec(ctx, lease, req)
	// A lease that was moved waits for a slot among the episodes.
	for deadline := time.Now().Add(patience); api.CodeOf(err) == api.CodeNoCapacity && time.Now().Before(deadline); {
		result, err = r.client.Exec(ctx, lease, req)
	}
	if err == nil && (result.ExitCode == nil || *result.ExitCode != 0) {
		err = fmt.Errorf("%s failed: %s", command, result.Stderr)
	}
	return err
}
