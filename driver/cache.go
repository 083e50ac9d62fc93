package driver

import (
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/store"
)

// prefetchBacklog bounds the templates that wait to be fetched. A prefetch is a hint, so more are dropped.
const prefetchBacklog = 16384

// prefetch queues templates for the node's cache.
func (n *Node) prefetch(digests []string) error {
	for _, digest := range digests {
		if err := store.CheckDigest(digest); err != nil {
			return api.Errorf(api.CodeInvalid, "templates: %v", err)
		}
	}
	for _, digest := range digests {
		select {
		case n.wanted <- digest:
		default:
		}
	}
	return nil
}

// fetchAhead fetches one template at a time, so that the templates of waiting leases come first.
func (n *Node) fetchAhead() {
	for {
		select {
		case <-n.ctx.Done():
			return
		case digest := <-n.wanted:
			if root, err := n.cache.Acquire(n.ctx, digest); err == nil {
				root.Release()
			} else if n.ctx.Err() == nil {
				n.log.Warn("a template could not be prefetched", "template", digest, "error", err)
			}
		}
	}
}

// listCache tells the allocators if the cached templates have changed.
func (n *Node) listCache() {
	cached := slices.Sorted(slices.Values(n.cache.Templates()))
	n.mu.Lock()
	defer n.mu.Unlock()
	if slices.Equal(cached, n.cached) {
		return
	}
	n.cached = append([]string{}, cached...)
	for w := range n.watchers {
		w.cached = n.cached
		w.wake()
	}
}
