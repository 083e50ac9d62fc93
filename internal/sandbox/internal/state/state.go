// Package state has what runtimes share: a sandbox's life cycle, and the files by which a later process adopts it.
package state

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Handle is a runtime's hold on one sandbox.
type Handle interface {
	comparable
	Kill(context.Context) error
	Detach()
}

// Roster has a directory for each sandbox, and the handles that this process holds on them.
type Roster[H Handle] struct {
	root, cgroup string

	mu sync.Mutex
	// held has the zero handle for a sandbox that is starting.
	held map[string]H
}

// OpenRoster keeps sandboxes in root/sandboxes. root must be a real path. cgroup, if set, is a parent that
// their cgroups share with those of other rosters.
func OpenRoster[H Handle](root, cgroup string) (*Roster[H], error) {
	r := &Roster[H]{root: root, cgroup: cgroup, held: map[string]H{}}
	return r, os.MkdirAll(r.Dir(""), 0o700)
}

// Dir is a sandbox's directory.
func (r *Roster[H]) Dir(id string) string { return filepath.Join(r.root, "sandboxes", id) }

// Cgroup names a sandbox's cgroup. It differs between state directories, so that several nodes can share a host.
func (r *Roster[H]) Cgroup(id string) (parent, name string) {
	sum := sha256.Sum256([]byte(r.root))
	if r.cgroup == "" {
		return fmt.Sprintf("paddock-%x", sum[:6]), id
	}
	return r.cgroup, fmt.Sprintf("%x-%s", sum[:6], id)
}

// List returns the id of each sandbox that has a directory.
func (r *Roster[H]) List() ([]string, error) {
	entries, err := os.ReadDir(r.Dir(""))
	if err != nil {
		return nil, fmt.Errorf("list sandboxes: %w", err)
	}
	var ids []string
	for _, entry := range entries {
		if entry.IsDir() && validID.MatchString(entry.Name()) {
			ids = append(ids, entry.Name())
		}
	}
	return ids, nil
}

// Attach returns the handle on a sandbox, which it gets from find if none is held.
func (r *Roster[H]) Attach(id string, find func(id string) (H, error)) (H, error) {
	var none H
	if !validID.MatchString(id) {
		return none, sandbox.ErrNotFound
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if h, ok := r.held[id]; ok {
		if h == none {
			return none, errors.New("it is still starting")
		}
		return h, nil
	}
	if _, err := os.Stat(r.Dir(id)); errors.Is(err, os.ErrNotExist) {
		return none, sandbox.ErrNotFound
	}
	h, err := find(id)
	if err != nil {
		return none, err
	}
	r.held[id] = h
	return h, nil
}

// Reserve makes a sandbox's directory, and keeps it from being adopted until Hold or Forget.
func (r *Roster[H]) Reserve(id string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := os.Mkdir(r.Dir(id), 0o700); err != nil {
		return err
	}
	var none H
	r.held[id] = none
	return nil
}

// Hold notes the handle on a sandbox that has started.
func (r *Roster[H]) Hold(id string, h H) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held[id] = h
}

// Forget drops a handle, unless a newer one has taken its place.
func (r *Roster[H]) Forget(id string, h H) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var none H
	if held := r.held[id]; held == h || held == none {
		delete(r.held, id)
	}
}

// KillAll kills every sandbox that has a directory, with find as for Attach.
func (r *Roster[H]) KillAll(ctx context.Context, find func(id string) (H, error)) error {
	ids, err := r.List()
	errs := []error{err}
	for _, id := range ids {
		h, err := r.Attach(id, find)
		if err == nil {
			err = h.Kill(ctx)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// DetachAll lets go of every sandbox that has started.
func (r *Roster[H]) DetachAll() {
	r.mu.Lock()
	handles := slices.Collect(maps.Values(r.held))
	r.mu.Unlock()
	var none H
	for _, h := range handles {
		if h != none {
			h.Detach()
		}
	}
}
