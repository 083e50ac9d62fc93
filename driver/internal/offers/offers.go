// Package offers streams a node's status, its leases and its cached templates to the allocators that watch it.
package offers

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Feed collects the changes that each watcher has yet to be sent. The zero value is ready, and is safe for concurrent use.
type Feed struct {
	mu       sync.Mutex
	watchers []*Watcher
	// cached is sorted. It is replaced and never changed, since events share it.
	cached []string
}

// Watcher is one allocator's watch.
type Watcher struct {
	feed    *Feed
	changed chan struct{}
	pending nodeapi.Event // guarded by the feed's mutex
}

// Subscribe adds a watcher whose first event lists the given leases. The caller must call its Run.
func (f *Feed) Subscribe(granted []nodeapi.Route) *Watcher {
	f.mu.Lock()
	defer f.mu.Unlock()
	w := &Watcher{feed: f, changed: make(chan struct{}, 1)}
	// An empty list must not be nil, which says that nothing has changed.
	w.pending = nodeapi.Event{Granted: granted, Cached: append([]string{}, f.cached...)}
	f.watchers = append(f.watchers, w)
	return w
}

// Run sends an event at once, after every change and at each heartbeat, until ctx is done or send fails.
func (w *Watcher) Run(ctx context.Context, status func() nodeapi.Status, send func(nodeapi.Event) error) {
	f := w.feed
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.watchers = slices.DeleteFunc(f.watchers, func(other *Watcher) bool { return other == w })
	}()
	for {
		f.mu.Lock()
		event := w.pending
		w.pending = nodeapi.Event{}
		f.mu.Unlock()
		event.Status = status() // read second, so that it is never older than the lists
		if send(event) != nil {
			return
		}
		select {
		case <-w.changed:
		case <-time.After(nodeapi.Heartbeat):
		case <-ctx.Done():
			return
		}
	}
}

// Wake tells the watchers that the node's status has changed.
func (f *Feed) Wake() { f.publish(func(*nodeapi.Event) {}) }

// Granted announces a lease. It withdraws any unsent news that an earlier placement of the lease has gone.
func (f *Feed) Granted(route nodeapi.Route) {
	f.publish(func(e *nodeapi.Event) {
		e.Granted = append(e.Granted, route)
		e.Gone = slices.DeleteFunc(e.Gone, func(id string) bool { return id == route.ID })
	})
}

// Gone announces that the node no longer answers for a lease.
func (f *Feed) Gone(id string) { f.publish(func(e *nodeapi.Event) { e.Gone = append(e.Gone, id) }) }

// SetCached announces the digests of the node's cached templates, if they have changed.
func (f *Feed) SetCached(digests []string) {
	cached := append([]string{}, digests...)
	slices.Sort(cached)
	f.mu.Lock()
	same := slices.Equal(cached, f.cached)
	f.cached = cached
	f.mu.Unlock()
	if !same {
		f.publish(func(e *nodeapi.Event) { e.Cached = f.cached })
	}
}

func (f *Feed) publish(change func(*nodeapi.Event)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, w := range f.watchers {
		change(&w.pending)
		select {
		case w.changed <- struct{}{}:
		default:
		}
	}
}
