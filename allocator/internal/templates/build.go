package templates

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// quietFor is the longest that a build's caller goes without progress, so that proxies keep its stream open.
const quietFor = 15 * time.Second

// Build builds what a valid request asks for, or joins a build of the same, and then points the
// request's name at it. A request that is refused outright never has progress called. Otherwise that
// gets each piece of the log, and an empty one at the start and during silences.
//
// The name is left alone if ctx ends first, so that a forgotten build cannot replace a later one.
func (c *Catalog) Build(ctx context.Context, tenant string, request api.TemplateRequest, progress func(log string)) (api.Template, error) {
	r, err := c.prepare(ctx, tenant, request)
	if err != nil {
		return api.Template{}, err
	}
	j := job{flightID: flightID{tenant, r.key()}, turns: c.pullTurns, run: r.make}
	if r.needsSandbox() || r.Dockerfile != nil {
		j.turns = c.stepTurns
	}
	f, err := c.join(j)
	if err != nil {
		return api.Template{}, err
	}
	defer c.leave(f)
	digest, err := f.follow(ctx, progress)
	if err == nil && r.context != nil {
		err = c.own(ctx, tenant, *r.context) // It no longer counts as storage.
	}
	if err != nil {
		return api.Template{}, err
	}
	return c.name(ctx, ledger.Template{
		Tenant: tenant, Name: request.Name, Digest: digest, Source: r.source(), RequestDigest: request.Digest(),
	})
}

func (f *flight) follow(ctx context.Context, progress func(string)) (string, error) {
	progress("")
	var offset int64
	for ended := false; ; {
		text, next, changed := f.log.read(offset)
		if offset = next; text != "" {
			progress(text)
		}
		if ended {
			return f.result()
		}
		select {
		case <-changed:
		case <-f.done:
			ended = true
		case <-time.After(quietFor):
			progress("")
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
}

// name completes and writes the record of a template that has proved usable.
func (c *Catalog) name(ctx context.Context, record ledger.Template) (api.Template, error) {
	m, err := c.load(ctx, record)
	if err != nil {
		return api.Template{}, err
	}
	if err := c.own(ctx, record.Tenant, m.Layers...); err != nil {
		return api.Template{}, err
	}
	record.Size, record.BuiltAt = sizeOf(m), time.Now().UTC()
	return describe(record, m), c.ledger.Templates.Put(ctx, record)
}

// prepare makes every check that needs no build, and pins down the request's source.
func (c *Catalog) prepare(ctx context.Context, tenant string, request api.TemplateRequest) (*recipe, error) {
	if err := c.needStore(); err != nil {
		return nil, err
	}
	r := &recipe{TemplateRequest: request, catalog: c, tenant: tenant}
	var err error
	switch {
	case r.Image != "":
		r.Image, err = c.canonical(r.Image)
	case r.Upload != nil:
		r.base, err = c.uploaded(ctx, tenant, *r.Upload)
	case r.Dockerfile != nil:
		r.context, err = c.checkDockerfile(ctx, tenant, *r.Dockerfile)
	default:
		var record ledger.Template
		if record, err = c.find(ctx, tenant, r.From); err == nil {
			r.From = record.Name + "@" + record.Digest
			r.base, err = c.load(ctx, record)
		}
	}
	if err == nil && r.needsSandbox() {
		err = c.checkBuildPool(ctx)
	}
	// A name for layers that the tenant has takes no more room.
	if err == nil && (r.Image != "" || r.Dockerfile != nil || len(r.Setup) > 0) {
		err = c.CheckStorage(ctx, tenant)
	}
	return r, err
}

func (c *Catalog) uploaded(ctx context.Context, tenant string, upload api.Upload) (image.Manifest, error) {
	config := upload.Config
	m := image.Manifest{
		Env: config.Env, User: config.User, WorkDir: config.WorkDir, Shell: config.Shell, Entrypoint: config.Entrypoint, Cmd: config.Cmd,
	}
	for _, digest := range upload.Layers {
		layer, err := c.Layer(ctx, tenant, digest)
		if err != nil {
			return m, err
		}
		m.Layers = append(m.Layers, image.Layer(layer))
	}
	if err := m.Validate(); err != nil {
		return m, api.Errorf(api.CodeInvalid, "upload: %v", err)
	}
	return m, nil
}

// checkDockerfile returns the build's context, which is nil if it has none.
func (c *Catalog) checkDockerfile(ctx context.Context, tenant string, file api.Dockerfile) (*image.Layer, error) {
	if err := build.Check(file.Text); err != nil {
		return nil, api.Errorf(api.CodeInvalid, "the Dockerfile is refused: %v", err)
	}
	if file.Context == "" {
		return nil, nil
	}
	layer, err := c.Layer(ctx, tenant, file.Context)
	return new(image.Layer(layer)), err
}

func (c *Catalog) checkBuildPool(ctx context.Context) error {
	if c.config.BuildPool == "" {
		return api.Errorf(api.CodeUnsatisfiable,
			"this build needs a sandbox, and the allocator has no pool for builds; the operator must give it --build-pool")
	}
	return c.cluster.CheckBuildPool(ctx, c.config.BuildPool)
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
