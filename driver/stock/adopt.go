package stock

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/paddock-rl/paddock/driver/box"
)

// Adopt takes over a sandbox that an earlier driver made. If it has died since, the box is done.
func (s *Stock) Adopt(ctx context.Context, id string, origin box.Origin) (*box.Box, error) {
	root, err := s.root(ctx, origin)
	if err != nil {
		return nil, err
	}
	sb, err := s.cfg.Runtimes.Adopt(ctx, origin.Runtime, id)
	if err != nil {
		root.Release()
		return nil, fmt.Errorf("adopting sandbox %s: %w", id, err)
	}
	if origin.HasGPUs() {
		sb = claimant{sb, s.claims.add(origin.Grant().IDs())}
	}
	b := box.Open(ctx, id, origin, root, sb, s.cfg.Watch)
	b.ForgetVictims()
	return b, nil
}

// Sweep kills every sandbox that keep does not name: an earlier driver's spares, and what it left half
// made. It must be called before the first order.
//
// It kills them all at once. A process needs the CPU to die, so on a busy node each takes a second or
// more, and the node is declared lost if its driver takes too long to start.
func (s *Stock) Sweep(ctx context.Context, keep map[string]bool) error {
	var mu sync.Mutex
	var errs []error
	note := func(err error) {
		mu.Lock()
		defer mu.Unlock()
		errs = append(errs, err)
	}
	var killers sync.WaitGroup
	for _, rt := range s.cfg.Runtimes.All() {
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
