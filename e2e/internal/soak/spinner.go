package soak

import (
	"context"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// burst spins for about five seconds, however little of the CPU it gets.
const burst = "while ((SECONDS < 5)); do :; done"

// spinWhile holds a lease of the episodes' pool, and so of their weight, and takes another if it is lost.
func (r *run) spinWhile(ctx context.Context, wanted func() bool) error {
	for wanted() {
		var lease api.Lease
		err := await(ctx, func(ctx context.Context) (err error) {
			lease, err = r.client.CreateLease(ctx, api.LeaseRequest{TTLSeconds: api.Seconds(api.MaxTTL)})
			return err
		})
		if err != nil {
			return fmt.Errorf("lease a spinner: %w", err)
		}
		r.spinIn(ctx, lease.ID, wanted)
		if err := await(ctx, func(ctx context.Context) error { return release(ctx, r.client, lease.ID) }); err != nil {
			return fmt.Errorf("release a spinner: %w", err)
		}
	}
	return nil
}

// spinIn also returns if a call fails. checkLeases judges whether the lease could be lost.
func (r *run) spinIn(ctx context.Context, lease string, wanted func() bool) {
	for wanted() {
		result, err := r.client.Exec(ctx, lease, api.ExecRequest{Program: api.Program{Command: burst}})
		if err != nil {
			return
		}
		r.journal.note(func(report *Report) { report.Load.SpinnerCPU += time.Duration(result.CPUMS) * time.Millisecond })
	}
}

// release passes for a lease that ended so long ago that it is forgotten.
func release(ctx context.Context, client *api.Client, lease string) error {
	if err := client.Release(ctx, lease); api.CodeOf(err) != api.CodeNotFound {
		return err
	}
	return nil
}
