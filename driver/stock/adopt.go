package stock

import (
	"context"
	"errors"
	"fmt"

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
func (s *Stock) Sweep(ctx context.Context, keep map[string]bool) error {
	var errs []error
	for _, rt := range s.cfg.Runtimes.All() {
		ids, err := rt.List()
		errs = append(errs, err)
		for _, id := range ids {
			if keep[id] {
				continue
			}
			sb, err := rt.Adopt(ctx, id)
			if err == nil {
				err = sb.Kill(ctx)
			}
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
