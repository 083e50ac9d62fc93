package soak

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-rl/paddock/api"
)

// measureWork returns a loop that takes workTime of this machine's CPU.
func (r *run) measureWork(ctx context.Context) (work string, err error) {
	const (
		loop  = "for ((i = 0; i < %d; i++)); do :; done"
		turns = 200_000
	)
	lease, err := r.client.CreateLease(ctx, api.LeaseRequest{})
	if err != nil {
		return "", err
	}
	result, err := r.client.Exec(ctx, lease.ID, api.ExecRequest{Program: api.Program{Command: fmt.Sprintf(loop, turns)}})
	if err := errors.Join(err, r.client.Release(ctx, lease.ID)); err != nil {
		return "", err
	}
	if result.CPUMS == 0 {
		return "", fmt.Errorf("a loop took no CPU time: %s", jsonLine(result))
	}
	return fmt.Sprintf(loop, turns*workTime.Milliseconds()/result.CPUMS), nil
}
