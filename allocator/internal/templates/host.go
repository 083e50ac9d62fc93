package templates

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// reportEvery spaces the lines of the log that say how far a download is.
const reportEvery = 2 * time.Second

// host is one build's build.Host.
type host struct {
	config    Config
	ledger    *ledger.Ledger
	catalog   *Catalog
	importer  *source.Importer
	sandboxes Sandboxes

	tenant, name string
	// again reads a registry's layers although the store has them.
	again  bool
	output *buildLog
}

// Base returns the tenant's template of that name if there is one, and else pulls the image.
func (h *host) Base(ctx context.Context, ref string, log io.Writer) (image.Manifest, error) {
	record, err := h.catalog.find(ctx, h.tenant, ref)
	if code := api.CodeOf(err); code == api.CodeNotFound || code == api.CodeInvalid {
		m, err := h.pull(ctx, ref, log)
		if err != nil {
			err = fmt.Errorf("no template is named %.200q, and as an image: %w", ref, err)
		}
		return m, err
	}
	if err != nil {
		return image.Manifest{}, err
	}
	return h.catalog.load(ctx, record)
}

func (h *host) pull(ctx context.Context, ref string, log io.Writer) (image.Manifest, error) {
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(log, format+"\n", args...) }
	say("Pulling %s", ref)
	img, err := h.config.Registries.Open(ctx, ref)
	if err != nil {
		return image.Manifest{}, err
	}
	reported := time.Now()
	// An image can claim any digest, so a layer that only other tenants have is downloaded all the same.
	reuse := func(ctx context.Context, layer image.Layer) (bool, error) { return h.catalog.has(ctx, h.tenant, layer) }
	stored := func(ctx context.Context, layer image.Layer) error { return h.catalog.own(ctx, h.tenant, layer) }
	m, err := h.importer.Import(ctx, img, source.ImportOptions{Again: h.again, Reuse: reuse, Stored: stored, Progress: func(p source.Progress) {
		const megabyte = 1e6
		layer := fmt.Sprintf("Layer %d of %d", p.Layer+1, len(img.Layers))
		switch {
		case p.Reused:
			say("%s: in the store already", layer)
		case p.Done:
			say("%s: stored, %.1f MB", layer, float64(p.Bytes)/megabyte)
		case time.Since(reported) > reportEvery:
			reported = time.Now()
			say("%s: %.1f of %.1f MB", layer, float64(p.Bytes)/megabyte, float64(img.Layers[p.Layer].Size)/megabyte)
		}
	}})
	if err != nil {
		return m, fmt.Errorf("pull %s: %w", ref, err)
	}
	return m, nil
}

// Open leases a sandbox for a step. A start command that the manifest inherits does not run in it.
func (h *host) Open(ctx context.Context, digest string) (build.Sandbox, error) {
	m, err := image.Load(ctx, h.config.Store, digest)
	if err == nil && (m.Start != "" || m.Ready != "") {
		m.Start, m.Ready, m.ReadyTimeoutSeconds = "", "", 0
		digest, err = m.Save(ctx, h.config.Store)
	}
	if err != nil {
		return nil, err
	}
	s, err := h.lease(ctx, digest)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Cached finds a step only if the store still has all that it made, and spares that from the next collection.
func (h *host) Cached(ctx context.Context, key string) (digest string, ok bool, err error) {
	step, err := h.ledger.Builds.Step(ctx, h.tenant, key)
	if err == nil {
		err = h.keep(ctx, step.Digest)
	}
	if errors.Is(err, ledger.ErrNotFound) || errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrCorrupt) {
		return "", false, nil
	}
	if err == nil && h.config.stale(step.UsedAt) {
		err = h.Cache(ctx, key, step.Digest)
	}
	return step.Digest, err == nil, err
}

func (h *host) keep(ctx context.Context, digest string) error {
	m, err := image.Load(ctx, h.config.Store, digest)
	if err != nil {
		return err
	}
	for _, blob := range append(m.Blobs(), digest) {
		if _, err := h.config.Store.Keep(ctx, blob); err != nil {
			return err
		}
	}
	return nil
}

// Cache records what a step led to.
func (h *host) Cache(ctx context.Context, key, digest string) error {
	return h.ledger.Builds.SetStep(ctx, h.tenant, key, digest)
}

func (h *host) checkBuildPool(ctx context.Context) error {
	if h.config.BuildPool == "" {
		return api.Errorf(api.CodeUnsatisfiable,
			"this build needs a sandbox, and the allocator has no pool for builds; the operator must give it --build-pool")
	}
	return h.sandboxes.CheckPool(ctx, h.config.BuildPool)
}
