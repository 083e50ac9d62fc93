package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
)

const (
	layersAtOnce      = 8
	layersOfOneAtOnce = 3
	downloadAttempts  = 4
	reportEveryBytes  = 4 << 20
)

// Importer copies images into a store. A layer that several imports need at once is read by one of
// them, so a process should have one Importer. It is safe for concurrent use.
type Importer struct {
	store *store.Store
	turns chan struct{}

	mu      sync.Mutex
	reading map[string]chan struct{} // by digest; closed at the end
}

// ImportOptions are all optional.
type ImportOptions struct {
	// Progress is called, one call at a time, as each layer starts, advances and ends.
	Progress func(Progress)
	// Again reads also the layers that the store has, which mends corrupt ones.
	Again bool
	// Reuse says whether a layer that the store has may be taken from there. Otherwise the image must
	// show that it has those bytes.
	Reuse func(context.Context, image.Layer) (bool, error)
	// Stored is called for each layer that was read, before another import can ask to reuse it.
	Stored func(context.Context, image.Layer) error
}

// Progress is the state of one layer.
type Progress struct {
	// Layer is an index into Image.Layers.
	Layer int
	// Bytes counts towards that layer's Size. It falls back to 0 if a download starts again.
	Bytes int64
	// Done means that the layer is stored, and Reused that it did not have to be read.
	Done, Reused bool
}

// NewImporter returns an Importer for s.
func NewImporter(s *store.Store) *Importer {
	return &Importer{store: s, turns: make(chan struct{}, layersAtOnce), reading: make(map[string]chan struct{})}
}

// Import stores the layers that the store lacks, and returns the image's manifest for the caller
// to complete and save. Errors are those of opening the image and of image.PutLayer.
func (im *Importer) Import(ctx context.Context, img *Image, options ImportOptions) (image.Manifest, error) {
	m := img.Config
	m.Layers = make([]image.Layer, len(img.Layers))
	var reporting sync.Mutex
	var total atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(layersOfOneAtOnce)
	for i, layer := range img.Layers {
		report := func(p Progress) {
			p.Layer = i
			if options.Progress != nil {
				reporting.Lock()
				defer reporting.Unlock()
				options.Progress(p)
			}
		}
		group.Go(func() (err error) {
			if m.Layers[i], err = im.layer(ctx, layer, options, report); err != nil {
				return fmt.Errorf("layer %d of %d: %w", i+1, len(img.Layers), err)
			}
			if total.Add(m.Layers[i].Size) > image.MaxImageBytes {
				return invalid("its layers expand past the limit of %d bytes", int64(image.MaxImageBytes))
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return image.Manifest{}, err
	}
	return m, nil
}

func (im *Importer) layer(ctx context.Context, layer Layer, options ImportOptions, report func(Progress)) (image.Layer, error) {
	release, err := im.claim(ctx, layer.Digest)
	if err != nil {
		return image.Layer{}, err
	}
	defer release()
	if !options.Again {
		stored, err := im.find(ctx, layer.Digest, options)
		if err == nil {
			report(Progress{Bytes: layer.Size, Done: true, Reused: true})
		}
		if !errors.Is(err, store.ErrNotFound) {
			return stored, err
		}
	}
	select {
	case im.turns <- struct{}{}:
		defer func() { <-im.turns }()
	case <-ctx.Done():
		return image.Layer{}, ctx.Err()
	}
	for attempt := 1; ; attempt++ {
		stored, err := im.read(ctx, layer, report)
		if err == nil && options.Stored != nil {
			return stored, options.Stored(ctx, stored)
		}
		if !errors.Is(err, errCut) || attempt == downloadAttempts {
			return stored, err
		}
	}
}

// find returns store.ErrNotFound also for a layer that may not be reused.
func (im *Importer) find(ctx context.Context, digest string, options ImportOptions) (image.Layer, error) {
	stored, err := image.FindLayer(ctx, im.store, digest)
	if err != nil || options.Reuse == nil {
		return stored, err
	}
	allowed, err := options.Reuse(ctx, stored)
	if err == nil && !allowed {
		err = store.ErrNotFound
	}
	return stored, err
}

// claim waits until no other import is at work on digest. Each then looks in the store for itself,
// so that one's cancellation or wrong login does not fail another.
func (im *Importer) claim(ctx context.Context, digest string) (release func(), err error) {
	for ctx.Err() == nil {
		im.mu.Lock()
		done, taken := im.reading[digest]
		if !taken {
			done = make(chan struct{})
			im.reading[digest] = done
		}
		im.mu.Unlock()
		if !taken {
			return func() {
				im.mu.Lock()
				defer im.mu.Unlock()
				delete(im.reading, digest)
				close(done)
			}, nil
		}
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

func (im *Importer) read(ctx context.Context, layer Layer, report func(Progress)) (image.Layer, error) {
	report(Progress{})
	r, err := layer.Open(ctx)
	if err != nil {
		return image.Layer{}, err
	}
	defer r.Close()
	counted := &counter{r: r, report: report}
	stored, err := image.PutLayer(ctx, im.store, counted)
	if err != nil {
		return image.Layer{}, err
	}
	if stored.Digest != layer.Digest {
		return image.Layer{}, invalid("its content has the digest %s, where %s was promised", stored.Digest, layer.Digest)
	}
	report(Progress{Bytes: counted.bytes, Done: true})
	return stored, nil
}

type counter struct {
	r               io.Reader
	report          func(Progress)
	bytes, reported int64
}

func (c *counter) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	c.bytes += int64(n)
	if c.bytes-c.reported >= reportEveryBytes {
		c.reported = c.bytes
		c.report(Progress{Bytes: c.bytes})
	}
	return n, err
}
