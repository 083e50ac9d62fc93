package spares

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// claims lets a GPU have one sandbox at a time. Two would take each other's memory and see each other's
// load, and one that was discarded a moment ago may not be dead yet.
type claims struct {
	mu   sync.Mutex
	held []*claim
}

type claim struct {
	gpus     []string
	released chan struct{}
}

// take waits until no sandbox has any of the GPUs.
func (c *claims) take(ctx context.Context, gpus []string) (release func(), err error) {
	for {
		c.mu.Lock()
		i := slices.IndexFunc(c.held, func(other *claim) bool {
			return slices.ContainsFunc(gpus, func(id string) bool { return slices.Contains(other.gpus, id) })
		})
		if i < 0 {
			defer c.mu.Unlock()
			return c.addLocked(gpus), nil
		}
		other := c.held[i]
		c.mu.Unlock()
		select {
		case <-other.released:
		case <-ctx.Done():
			return nil, fmt.Errorf("another sandbox still has the GPUs %v: %w", other.gpus, ctx.Err())
		}
	}
}

// add is take for a sandbox that already runs.
func (c *claims) add(gpus []string) (release func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.addLocked(gpus)
}

func (c *claims) addLocked(gpus []string) (release func()) {
	own := &claim{gpus: gpus, released: make(chan struct{})}
	c.held = append(c.held, own)
	return sync.OnceFunc(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.held = slices.DeleteFunc(c.held, func(other *claim) bool { return other == own })
		close(own.released)
	})
}

// claimant is a sandbox that gives up its GPUs once it has been killed.
type claimant struct {
	sandbox.Sandbox
	release func()
}

func (c claimant) Kill(ctx context.Context) error {
	err := c.Sandbox.Kill(ctx)
	select {
	case <-c.Done(): // even if its files could not be removed
		c.release()
	default:
	}
	return err
}

// equip adds the origin's GPUs to spec, once they are free. The caller must pass release to a claimant, or call it.
func (s *Pool) equip(ctx context.Context, origin instance.Origin, spec *sandbox.Spec) (release func(), err error) {
	if !origin.HasGPUs() {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	grant := origin.Grant()
	handover, err := s.cfg.GPUs.Resolve(ctx, grant)
	if err != nil {
		return nil, err
	}
	spec.GPUs, spec.Mounts = handover.GPUs, append(spec.Mounts, handover.Mounts...)
	return s.claims.take(ctx, grant.IDs())
}
