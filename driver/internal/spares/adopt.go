package spares

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	// adoptFor is short, since the node serves none of its leases until it has them all.
	adoptFor   = 2 * time.Second
	adoptEvery = 250 * time.Millisecond
)

// Adopt takes over a sandbox that an earlier driver made, and gives it weight. If it has died since, the instance is done.
// An error costs the sandbox, so a system call that fails, as for want of descriptors, gets more tries.
func (p *Pool) Adopt(ctx context.Context, id string, origin instance.Origin, weight int) (*instance.Instance, error) {
	for deadline := time.Now().Add(adoptFor); ; {
		inst, err := p.adopt(ctx, id, origin, weight)
		_, system := errors.AsType[syscall.Errno](err)
		if !system || errors.Is(err, fs.ErrNotExist) || time.Now().After(deadline) {
			return inst, err
		}
		p.cfg.Logger.Warn("a sandbox could not be adopted; trying again", "sandbox", id, "error", err)
		if clock.Sleep(ctx, adoptEvery) != nil {
			return nil, err
		}
	}
}

func (p *Pool) adopt(ctx context.Context, id string, origin instance.Origin, weight int) (*instance.Instance, error) {
	root, err := p.root(ctx, origin)
	if err != nil {
		return nil, err
	}
	sb, err := p.cfg.Runtimes.Adopt(ctx, origin.Runtime, id)
	if err != nil {
		root.Release()
		return nil, fmt.Errorf("adopting sandbox %s: %w", id, err)
	}
	if origin.HasGPUs() {
		sb = gpuSandbox{sb, p.gpuLocks.add(origin.Grant().IDs())}
	}
	inst := instance.Open(ctx, id, origin, root, sb, p.cfg.Instance)
	inst.ForgetVictims()
	_ = inst.SetWeight(weight) // it fails only if the sandbox has died, which the instance finds
	return inst, nil
}

// Sweep kills every sandbox that keep does not name: an earlier driver's spares, and what it left half
// made. It must be called before the first claim.
//
// It kills them all at once, since the node serves no lease until it has returned.
func (p *Pool) Sweep(ctx context.Context, keep map[string]bool) error {
	var mu sync.Mutex
	var errs []error
	note := func(err error) {
		mu.Lock()
		defer mu.Unlock()
		errs = append(errs, err)
	}
	var killers sync.WaitGroup
	for _, rt := range p.cfg.Runtimes.All() {
		ids, err := rt.List()
		note(err)
		for _, id := range ids {
			if keep[id] {
				continue
			}
			killers.Go(func() {
				sb, err := rt.Adopt(ctx, id)
				if err == nil {
					err = sb.Kill(ctx)
				}
				note(err)
			})
		}
	}
	killers.Wait()
	return errors.Join(errs...)
}
