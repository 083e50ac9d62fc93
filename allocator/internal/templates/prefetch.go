package templates

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

const (
	// maxBacklog bounds the images that wait to be built for a prefetch.
	maxBacklog = 20 * api.MaxPrefetch
	// lookUps bounds the reads of Consul or the store that one request makes at once.
	lookUps = 8
)

// wish is an image that nodes of a pool should fetch once it is built.
type wish struct{ tenant, pool, canonical string }

// backlog is the wishes that are yet to be granted, in order. It is guarded by Catalog.mu.
type backlog struct {
	wishes  []wish
	queued  map[wish]bool
	workers int
}

// Prefetch has nodes fetch what a valid request names, and builds the images that are missing.
// It waits for neither. The wishes are lost if this allocator ends, and leases then build as usual.
func (c *Catalog) Prefetch(ctx context.Context, tenant string, request api.PrefetchRequest) (api.Prefetched, error) {
	pool := cmp.Or(request.Pool, api.DefaultPoolOf(tenant))
	if err := c.cluster.CheckPool(ctx, tenant, pool); err != nil {
		return api.Prefetched{}, err
	}
	type entry struct{ given, ref, canonical, digest string }
	var entries []entry
	for _, ref := range request.Templates {
		entries = append(entries, entry{given: ref, ref: ref})
	}
	for _, reference := range request.Images {
		canonical, err := c.canonical(reference)
		if err != nil {
			return api.Prefetched{}, err
		}
		entries = append(entries, entry{given: reference, ref: imageName(canonical), canonical: canonical})
	}
	reads, reading := errgroup.WithContext(ctx)
	reads.SetLimit(lookUps)
	for i := range entries {
		reads.Go(func() (err error) {
			if _, entries[i].digest, err = c.Resolve(reading, tenant, entries[i].ref); api.CodeOf(err) == api.CodeNotFound {
				return nil
			}
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		return api.Prefetched{}, err
	}
	reply := api.Prefetched{Fetching: []string{}, Building: []string{}, Unknown: []string{}}
	var digests []string
	var wishes []wish
	for _, e := range entries {
		switch {
		case e.digest != "":
			reply.Fetching, digests = append(reply.Fetching, e.given), append(digests, e.digest)
		case e.canonical != "":
			reply.Building, wishes = append(reply.Building, e.given), append(wishes, wish{tenant, pool, e.canonical})
		default:
			reply.Unknown = append(reply.Unknown, e.given)
		}
	}
	if err := c.enqueue(wishes); err != nil {
		return api.Prefetched{}, err
	}
	return reply, c.cluster.Prefetch(ctx, pool, digests)
}

func (c *Catalog) enqueue(wishes []wish) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := &c.backlog
	if c.ctx.Err() != nil {
		return errShuttingDown
	}
	wishes = slices.DeleteFunc(wishes, func(w wish) bool { return b.queued[w] })
	if len(b.wishes)+len(wishes) > maxBacklog {
		return api.Errorf(api.CodeNoCapacity, "%d images are waiting to be prefetched, and the limit is %d; try again", len(b.wishes), maxBacklog)
	}
	for _, w := range wishes {
		b.wishes, b.queued[w] = append(b.wishes, w), true
		// Half of the turns stay free for the images that a lease is waiting for.
		if b.workers < max(c.config.Parallel/2, 1) {
			b.workers++
			c.work.Go(c.grantWishes)
		}
	}
	return nil
}

func (c *Catalog) grantWishes() {
	for {
		w, ok := c.nextWish()
		if !ok {
			return
		}
		digest, err := c.ensureImage(c.ctx, c.ctx, w.tenant, w.canonical)
		if err == nil {
			err = c.cluster.Prefetch(c.ctx, w.pool, []string{digest})
		}
		if err != nil && c.ctx.Err() == nil {
			c.log.Warn("cannot prefetch an image", "image", w.canonical, "error", err)
		}
	}
}

// nextWish counts its worker out if there is none.
func (c *Catalog) nextWish() (w wish, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := &c.backlog
	if len(b.wishes) == 0 || c.ctx.Err() != nil {
		b.workers--
		return wish{}, false
	}
	w, b.wishes = b.wishes[0], b.wishes[1:]
	delete(b.queued, w)
	return w, true
}
