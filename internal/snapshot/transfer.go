package snapshot

import (
	"context"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
)

// laneCount is how many chunks a cache moves at once in each direction.
const laneCount = 8

type buffer [maxChunkBytes]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// lanes bounds the memory and the requests of all the transfers that share it.
type lanes chan struct{}

func (l lanes) enter(ctx context.Context) (*buffer, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	select {
	case l <- struct{}{}:
		return buffers.Get().(*buffer), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l lanes) leave(buf *buffer) {
	buffers.Put(buf)
	<-l
}

// run starts work in g as soon as a lane is free.
func (l lanes) run(ctx context.Context, g *errgroup.Group, work func(*buffer) error) error {
	buf, err := l.enter(ctx)
	if err != nil {
		return err
	}
	g.Go(func() error {
		defer l.leave(buf)
		return work(buf)
	})
	return nil
}

// fanOut runs feed, waits for all that it started in the group, and returns the first error.
func fanOut(ctx context.Context, feed func(context.Context, *errgroup.Group) error) error {
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() error { return feed(ctx, g) })
	return g.Wait()
}

// digestSet is safe for concurrent use. Its zero value is empty.
type digestSet struct {
	mu  sync.Mutex
	has map[string]bool
}

// add reports whether digest is new.
func (s *digestSet) add(digest string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.has[digest] {
		return false
	}
	if s.has == nil {
		s.has = map[string]bool{}
	}
	s.has[digest] = true
	return true
}

func (s *digestSet) list() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.has))
}
