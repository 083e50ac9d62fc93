package templates

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/api"
)

// maxBacklog bounds the images that wait to be built for a prefetch.
const maxBacklog = 20 * api.MaxPrefetch

// prefetchItem is an image that nodes of a pool should fetch once it is built.
type prefetchItem struct{ tenant, pool, canonical string }

// Prefetcher has nodes fetch templates ahead of their leases. Its owner must call Run.
type Prefetcher struct {
	builder *Builder
	pools   *pools.Directory
	log     hclog.Logger
	backlog chan prefetchItem

	// mu is held to add to the backlog, and guards the set of what is in it.
	mu     sync.Mutex
	queued map[prefetchItem]bool
}

// NewPrefetcher returns a Prefetcher that builds the missing images with builder.
func NewPrefetcher(builder *Builder, directory *pools.Directory, logger hclog.Logger) *Prefetcher {
	return &Prefetcher{builder: builder, pools: directory, log: logger, backlog: make(chan prefetchItem, maxBacklog), queued: map[prefetchItem]bool{}}
}

// Prefetch has nodes fetch what a valid request names, and builds the images that are missing.
// It waits for neither. The backlog is lost if this allocator ends, and leases then build as usual.
func (p *Prefetcher) Prefetch(ctx context.Context, tenant string, request api.PrefetchRequest) (api.Prefetched, error) {
	pool := cmp.Or(request.Pool, api.DefaultPoolOf(tenant))
	if err := p.pools.CheckOwner(ctx, tenant, pool); err != nil {
		return api.Prefetched{}, err
	}
	type entry struct{ given, ref, canonical, digest string }
	var entries []entry
	for _, ref := range request.Templates {
		entries = append(entries, entry{given: ref, ref: ref})
	}
	for _, reference := range request.Images {
		canonical, err := p.builder.config.canonical(reference)
		if err != nil {
			return api.Prefetched{}, err
		}
		entries = append(entries, entry{given: reference, ref: imageName(canonical), canonical: canonical})
	}
	reads, reading := errgroup.WithContext(ctx)
	reads.SetLimit(parallelReads)
	for i := range entries {
		reads.Go(func() (err error) {
			if _, entries[i].digest, err = p.builder.catalog.Resolve(reading, tenant, entries[i].ref); api.CodeOf(err) == api.CodeNotFound {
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
	var items []prefetchItem
	for _, e := range entries {
		switch {
		case e.digest != "":
			reply.Fetching, digests = append(reply.Fetching, e.given), append(digests, e.digest)
		case e.canonical != "":
			reply.Building, items = append(reply.Building, e.given), append(items, prefetchItem{tenant, pool, e.canonical})
		default:
			reply.Unknown = append(reply.Unknown, e.given)
		}
	}
	if err := p.enqueue(items); err != nil {
		return api.Prefetched{}, err
	}
	return reply, p.pools.Prefetch(ctx, pool, digests)
}

func (p *Prefetcher) enqueue(items []prefetchItem) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	items = slices.DeleteFunc(items, func(item prefetchItem) bool { return p.queued[item] })
	if waiting := len(p.backlog); waiting+len(items) > maxBacklog {
		return api.Errorf(api.CodeNoCapacity, "%d images are waiting to be prefetched, and the limit is %d; try again", waiting, maxBacklog)
	}
	for _, item := range items {
		p.queued[item] = true
		p.backlog <- item
	}
	return nil
}

// Run works through the backlog until ctx is done. Half of the builder's turns stay free for the images that a lease is waiting for.
func (p *Prefetcher) Run(ctx context.Context) {
	loop.All(ctx, slices.Repeat([]func(context.Context){p.work}, max(p.builder.config.Parallel/2, 1))...)
}

func (p *Prefetcher) work(ctx context.Context) {
	for {
		var item prefetchItem
		select {
		case item = <-p.backlog:
		case <-ctx.Done():
			return
		}
		p.mu.Lock()
		delete(p.queued, item)
		p.mu.Unlock()
		digest, err := p.builder.ensureImage(ctx, ctx, item.tenant, item.canonical)
		if err == nil {
			err = p.pools.Prefetch(ctx, item.pool, []string{digest})
		}
		if ctx.Err() != nil || errors.Is(err, errShuttingDown) {
			return
		}
		if err != nil {
			p.log.Warn("cannot prefetch an image", "image", item.canonical, "error", err)
		}
	}
}
