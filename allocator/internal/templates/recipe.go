package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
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

// attempts is how often a build is tried when the platform fails its sandboxes.
const attempts = 3

// recipe is a request that has passed its checks. Its Image is canonical, and its From has a digest.
type recipe struct {
	api.TemplateRequest
	host   host
	tenant string
	// base is the source, if that is an upload or a template.
	base    image.Manifest
	context *image.Layer
}

// needsSandbox is what can be told beforehand. A Dockerfile may turn out to need one too.
func (r *recipe) needsSandbox() bool {
	return len(r.Setup) > 0 || cmp.Or(r.Start, r.Ready, r.base.Start, r.base.Ready) != ""
}

// make returns the digest of a template that is saved and usable.
func (r *recipe) make(ctx context.Context, log *buildLog) (string, error) {
	h := &r.host
	h.tenant, h.name = r.tenant, r.Name
	h.again, h.output = r.NoCache, log
	for attempt := 1; ; attempt++ {
		digest, err := r.attempt(ctx, h)
		if _, again := errors.AsType[retryable](err); !again || attempt == attempts || ctx.Err() != nil {
			return digest, err
		}
		log.printf("Starting again, since %v", err)
	}
}

func (r *recipe) attempt(ctx context.Context, h *host) (digest string, err error) {
	builder := build.Builder{Store: h.config.Store, Host: h, Log: h.output}
	m := r.base
	switch file := r.Dockerfile; {
	case r.Image != "":
		m, err = h.pull(ctx, r.Image, h.output)
	case file != nil:
		m, err = builder.Dockerfile(ctx, build.Dockerfile{
			Text: file.Text, Context: r.context, Args: file.Args, Target: file.Target, NoCache: r.NoCache,
		})
	}
	if err != nil {
		return "", err
	}
	m = r.configure(m)
	if len(r.Setup) > 0 {
		if m, err = builder.Setup(ctx, m, r.Setup, r.NoCache); err != nil {
			return "", err
		}
	}
	// These come last, so that a change to them finds every step in the cache.
	m.Start, m.Ready = cmp.Or(r.Start, m.Start), cmp.Or(r.Ready, m.Ready)
	m.ReadyTimeoutSeconds = cmp.Or(r.ReadyTimeoutSeconds, m.ReadyTimeoutSeconds)
	if digest, err = m.Save(ctx, h.config.Store); err != nil {
		return "", err
	}
	if m.Start != "" || m.Ready != "" {
		h.output.printf("Starting a sandbox to see that it becomes ready")
		s, err := h.lease(ctx, digest)
		if err != nil {
			return "", err
		}
		_ = s.Close(ctx) // A lease that is not released ends at its TTL.
	}
	return digest, nil
}

// configure applies the request's defaults for commands.
func (r *recipe) configure(m image.Manifest) image.Manifest {
	m.Env = slices.DeleteFunc(slices.Clone(m.Env), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		_, replaced := r.Env[name]
		return replaced
	})
	for _, name := range slices.Sorted(maps.Keys(r.Env)) {
		m.Env = append(m.Env, name+"="+r.Env[name])
	}
	m.User, m.WorkDir = cmp.Or(r.User, m.User), cmp.Or(r.WorkDir, m.WorkDir)
	if len(r.Shell) > 0 {
		m.Shell = r.Shell
	}
	return m
}

// key is the same for the requests that can share one build.
func (r *recipe) key() string {
	return fmt.Sprintf("%s-%t", strings.TrimPrefix(r.Digest(), "sha256:"), r.NoCache)
}

func (r *recipe) source() string {
	switch {
	case r.Image != "":
		return "image " + r.Image
	case r.Upload != nil:
		return "uploaded image"
	case r.Dockerfile != nil:
		return "Dockerfile"
	default:
		return "template " + r.From
	}
}
