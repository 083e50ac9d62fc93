package runtimes

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// load opens those builds of a runtime that are not open yet. The error is the current build's. Earlier
// ones are opened all the same, since their sandboxes need nothing of it.
func (s *Set) load(ctx context.Context, f family) error {
	current, fresh, failure := install(s.cfg.ProgramDir, f)
	entries, err := os.ReadDir(s.cfg.ProgramDir)
	if failure == nil {
		failure = err
	}
	var opened []*build
	for _, entry := range entries {
		dir := entry.Name()
		b := &build{programs: filepath.Join(s.cfg.ProgramDir, dir), state: filepath.Join(s.stateDir(f), dir)}
		if !f.owns(dir) || s.isOpen(b.state) {
			continue
		}
		switch b.Runtime, err = f.open(ctx, b.programs, b.state); {
		case err == nil:
			opened = append(opened, b)
		case dir != current:
			s.cfg.Logger.Error("an earlier build of a runtime cannot be used", "dir", b.programs, "error", err)
		case fresh: // nothing can need it yet
			failure = errors.Join(err, os.RemoveAll(b.programs))
		default:
			failure = err
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.builds, s.failures[f.name] = append(s.builds, opened...), failure
	for _, b := range s.builds {
		b.current = b.current || failure == nil && filepath.Base(b.programs) == current
	}
	close(s.changed)
	s.changed = make(chan struct{})
	return failure
}

func (s *Set) isOpen(state string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.builds, func(b *build) bool { return b.state == state })
}

// purgeUnopened kills the sandboxes that no build can adopt. Their leases are about to fail.
func (s *Set) purgeUnopened(ctx context.Context, f family) {
	if err := s.purge(ctx, f); err != nil {
		s.cfg.Logger.Error("sandboxes of a runtime that cannot be used were not removed", "runtime", f.name, "error", err)
	}
}

// purge kills the sandboxes of each build of a runtime that is not open.
func (s *Set) purge(ctx context.Context, f family) error {
	entries, err := os.ReadDir(s.stateDir(f))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if state := filepath.Join(s.stateDir(f), entry.Name()); !s.isOpen(state) {
			err = errors.Join(err, f.purge(ctx, state))
		}
	}
	return err
}
