package spares

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// gpuLocks lets a GPU have one sandbox at a time. Two would take each other's memory and see each other's
// load, and one that was discarded a moment ago may not be dead yet.
type gpuLocks struct {
	mu   sync.Mutex
	held []*gpuLock
}

type gpuLock struct {
	gpus     []string
	released chan struct{}
}

// take waits until no sandbox has any of the GPUs.
func (l *gpuLocks) take(ctx context.Context, gpus []string) (release func(), err error) {
	for {
		l.mu.Lock()
		i := slices.IndexFunc(l.held, func(other *gpuLock) bool {
			return slices.ContainsFunc(gpus, func(id string) bool { return slices.Contains(other.gpus, id) })
		})
		if i < 0 {
			defer l.mu.Unlock()
			return l.addLocked(gpus), nil
		}
		other := l.held[i]
		l.mu.Unlock()
		select {
		case <-other.released:
		case <-ctx.Done():
			return nil, fmt.Errorf("another sandbox still has the GPUs %v: %w", other.gpus, ctx.Err())
		}
	}
}

// add is take for a sandbox that already runs.
func (l *gpuLocks) add(gpus []string) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.addLocked(gpus)
}

func (l *gpuLocks) addLocked(gpus []string) (release func()) {
	own := &gpuLock{gpus: gpus, released: make(chan struct{})}
	l.held = append(l.held, own)
	return sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.held = slices.DeleteFunc(l.held, func(other *gpuLock) bool { return other == own })
		close(own.released)
	})
}

// gpuSandbox is a sandbox that gives up its GPUs once it has been killed.
type gpuSandbox struct {
	sandbox.Sandbox
	release func()
}

func (g gpuSandbox) Kill(ctx context.Context) error {
	err := g.Sandbox.Kill(ctx)
	select {
	case <-g.Done(): // even if its files could not be removed
		g.release()
	default:
	}
	return err
}

// attachGPUs adds the origin's GPUs to spec, once they are free. The caller must pass release to a gpuSandbox, or call it.
func (p *Pool) attachGPUs(ctx context.Context, origin instance.Origin, spec *sandbox.Spec) (release func(), err error) {
	if !origin.HasGPUs() {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	grant := origin.Grant()
	handover, err := p.cfg.GPUs.Resolve(ctx, grant)
	if err != nil {
		return nil, err
	}
	spec.GPUs, spec.Mounts = handover.GPUs, append(spec.Mounts, handover.Mounts...)
	return p.gpuLocks.take(ctx, grant.IDs())
}
