package templates

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// Sandboxes is how a build gets a sandbox. These are functions because the parts that grant leases need a Builder themselves.
type Sandboxes struct {
	// CheckPool refuses a pool that does not exist, or that has secrets.
	CheckPool func(ctx context.Context, pool string) error
	// Lease leases a template that may have no name yet, on a slot with no secrets.
	Lease func(ctx context.Context, tenant, digest string, request api.LeaseRequest) (api.Lease, error)
	// Transport carries the calls under a lease's path to its node.
	Transport func(tenant, id string) http.RoundTripper
}

// Builder builds templates and pulls images. It is safe for concurrent use.
type Builder struct {
	config  Config
	ledger  *ledger.Ledger
	catalog *Catalog
	// host has what the hosts of all builds share.
	host host
	jobs *jobs
	// Pulls have turns of their own, so that a lease's image does not wait for long Dockerfiles.
	stepTurns, pullTurns turns
}

// NewBuilder returns a Builder that adds its templates to catalog.
func NewBuilder(catalog *Catalog, sandboxes Sandboxes, logger hclog.Logger) *Builder {
	config, records := catalog.config, catalog.ledger
	return &Builder{
		config: config, ledger: records, catalog: catalog, jobs: newJobs(config, records, logger),
		host:      host{config: config, ledger: records, catalog: catalog, importer: source.NewImporter(config.Store), sandboxes: sandboxes},
		stepTurns: make(turns, config.Parallel), pullTurns: make(turns, config.Parallel),
	}
}

// Close ends the builds that run here and releases their leases. Allocators that await one take it over.
func (b *Builder) Close() { b.jobs.close() }

// Build builds what a valid request asks for, or joins a build of the same, and then points the
// request's name at it. A request that is refused outright never has progress called. Otherwise that
// gets each piece of the log, and an empty one at the start and during silences.
//
// The name is left alone if ctx ends first, so that a forgotten build cannot replace a later one.
func (b *Builder) Build(ctx context.Context, tenant string, request api.TemplateRequest, progress func(log string)) (api.Template, error) {
	r, err := b.prepare(ctx, tenant, request)
	if err != nil {
		return api.Template{}, err
	}
	j := job{jobID: jobID{tenant, r.key()}, turns: b.pullTurns, run: r.make}
	if r.needsSandbox() || r.Dockerfile != nil {
		j.turns = b.stepTurns
	}
	f, err := b.jobs.join(j)
	if err != nil {
		return api.Template{}, err
	}
	defer b.jobs.leave(f)
	digest, err := f.follow(ctx, progress)
	if err == nil && r.context != nil {
		err = b.catalog.own(ctx, tenant, *r.context) // It no longer counts as storage.
	}
	if err != nil {
		return api.Template{}, err
	}
	return b.catalog.name(ctx, ledger.Template{
		Tenant: tenant, Name: request.Name, Digest: digest, Source: r.source(), RequestDigest: request.Digest(),
	})
}

// prepare makes every check that needs no build, and fixes the request's source.
func (b *Builder) prepare(ctx context.Context, tenant string, request api.TemplateRequest) (*recipe, error) {
	if err := b.config.needStore(); err != nil {
		return nil, err
	}
	r := &recipe{TemplateRequest: request, host: b.host, tenant: tenant}
	var err error
	switch {
	case r.Image != "":
		r.Image, err = b.config.canonical(r.Image)
	case r.Upload != nil:
		r.base, err = b.uploaded(ctx, tenant, *r.Upload)
	case r.Dockerfile != nil:
		r.context, err = b.checkDockerfile(ctx, tenant, *r.Dockerfile)
	default:
		var record ledger.Template
		if record, err = b.catalog.find(ctx, tenant, r.From); err == nil {
			r.From = record.Name + "@" + record.Digest
			r.base, err = b.catalog.load(ctx, record)
		}
	}
	if err == nil && r.needsSandbox() {
		err = b.host.checkBuildPool(ctx)
	}
	// A name for layers that the tenant has takes no more room.
	if err == nil && (r.Image != "" || r.Dockerfile != nil || len(r.Setup) > 0) {
		err = b.catalog.CheckStorage(ctx, tenant)
	}
	return r, err
}

func (b *Builder) uploaded(ctx context.Context, tenant string, upload api.Upload) (image.Manifest, error) {
	config := upload.Config
	m := image.Manifest{
		Env: config.Env, User: config.User, WorkDir: config.WorkDir, Shell: config.Shell, Entrypoint: config.Entrypoint, Cmd: config.Cmd,
	}
	for _, digest := range upload.Layers {
		layer, err := b.catalog.Layer(ctx, tenant, digest)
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
func (b *Builder) checkDockerfile(ctx context.Context, tenant string, file api.Dockerfile) (*image.Layer, error) {
	if err := build.Check(file.Text); err != nil {
		return nil, api.Errorf(api.CodeInvalid, "the Dockerfile is refused: %v", err)
	}
	if file.Context == "" {
		return nil, nil
	}
	layer, err := b.catalog.Layer(ctx, tenant, file.Context)
	return new(image.Layer(layer)), err
}

// imageName returns the name of the template that stands for an image once it has been leased.
func imageName(canonical string) string {
	name := "image:" + strings.Replace(canonical, "@", ":", 1)
	if api.CheckName("image", name) != nil {
		return fmt.Sprintf("image:%x", sha256.Sum256([]byte(canonical)))
	}
	return name
}

func (c Config) canonical(reference string) (string, error) {
	if err := c.needStore(); err != nil {
		return "", err
	}
	canonical, err := c.Registries.Canonical(reference)
	if errors.Is(err, image.ErrInvalid) {
		return "", api.Errorf(api.CodeInvalid, "%v", err)
	}
	if err != nil {
		return "", explain(err)
	}
	return canonical, nil
}

// ResolveImage is Catalog.Resolve for a reference to a registry, which only its first use calls on.
// If the image is not built by the deadline the error is template_building, and the build goes on.
func (b *Builder) ResolveImage(ctx context.Context, tenant, reference string, deadline time.Time) (name, digest string, err error) {
	canonical, err := b.config.canonical(reference)
	if err != nil {
		return "", "", err
	}
	waiting, cancel := context.WithDeadlineCause(context.WithoutCancel(ctx), deadline,
		api.Errorf(api.CodeTemplateBuilding, "the image %s is still being pulled; try again, or raise wait_seconds", canonical))
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	digest, err = b.ensureImage(ctx, waiting, tenant, canonical)
	return imageName(canonical), digest, err
}

// ensureImage looks an image up within ctx. If it has to be built, it waits for that within waiting.
func (b *Builder) ensureImage(ctx, waiting context.Context, tenant, canonical string) (string, error) {
	name := imageName(canonical)
	if digest, err := b.ledger.Templates.Digest(ctx, tenant, name); !errors.Is(err, ledger.ErrNotFound) {
		return digest, err
	}
	last, err := b.ledger.Builds.Outcome(ctx, tenant, name)
	if err != nil {
		return "", err
	}
	if last.Error != nil && last.Error.Code == api.CodeTemplateFailed && time.Since(last.EndedAt) < b.config.RememberFailure {
		return "", last.Error
	}
	if err := b.catalog.CheckStorage(ctx, tenant); err != nil {
		return "", err
	}
	f, err := b.jobs.join(job{
		jobID: jobID{tenant, name}, turns: b.pullTurns, unattended: true,
		run: func(ctx context.Context, log *buildLog) (string, error) {
			return b.buildImage(ctx, tenant, canonical, log)
		},
	})
	if err != nil {
		return "", err
	}
	defer b.jobs.leave(f)
	select {
	case <-f.done:
		return f.result()
	case <-waiting.Done():
		return "", context.Cause(waiting)
	}
}

// buildImage runs under the build's lock, and writes the name before that is released.
func (b *Builder) buildImage(ctx context.Context, tenant, canonical string, log *buildLog) (string, error) {
	request := api.TemplateRequest{Name: imageName(canonical), Image: canonical}
	if digest, err := b.ledger.Templates.Digest(ctx, tenant, request.Name); !errors.Is(err, ledger.ErrNotFound) {
		return digest, err
	}
	r := &recipe{TemplateRequest: request, host: b.host, tenant: tenant}
	digest, err := r.make(ctx, log)
	if err != nil {
		return "", err
	}
	_, err = b.catalog.name(ctx, ledger.Template{
		Tenant: tenant, Name: request.Name, Digest: digest, Source: r.source(), RequestDigest: request.Digest(),
	})
	return digest, err
}

// maxMessageBytes keeps an error, which may quote a command, well inside a Consul record.
const maxMessageBytes = 8 << 10

var errShuttingDown = api.Errorf(api.CodeUnavailable, "this allocator is shutting down; try again")

// explain says what a failed build means to its caller. Only a failure that the request or its
// sources brought about is without a fault.
func explain(err error) *api.Error {
	failure := classify(err)
	if len(failure.Message) > maxMessageBytes {
		failure.Message = failure.Message[:maxMessageBytes] + "…"
	}
	return failure
}

func classify(err error) *api.Error {
	failed := func(advice string) *api.Error { return api.Errorf(api.CodeTemplateFailed, "%v%s", err, advice) }
	platform := func(failure *api.Error, retryable bool) *api.Error {
		failure.Fault, failure.Retryable = api.FaultPlatform, retryable
		return failure
	}
	_, step := errors.AsType[*build.Error](err)
	refusal, refused := errors.AsType[*api.Error](err)
	switch {
	case refused:
		whole := *refusal
		whole.Message = err.Error()
		return &whole
	case errors.Is(err, source.ErrNotAllowed):
		return api.Errorf(api.CodeForbidden, "%v", err)
	case errors.Is(err, source.ErrUnavailable):
		return platform(failed(""), true)
	case errors.Is(err, store.ErrNoSpace):
		return storeFull(api.CodeTemplateFailed, err)
	case errors.Is(err, store.ErrNotFound), errors.Is(err, store.ErrCorrupt):
		return platform(failed("; build it again with no_cache"), false)
	case step, errors.Is(err, source.ErrNotFound), errors.Is(err, source.ErrLogin),
		errors.Is(err, source.ErrPlatform), errors.Is(err, image.ErrInvalid):
		return failed("")
	default:
		return api.Errorf(api.CodeUnavailable, "%v", err)
	}
}

func storeFull(code api.Code, err error) *api.Error {
	failure := api.Errorf(code, "the store's disk is full (%v); delete templates and collect the store, or give it more room", err)
	failure.Fault = api.FaultPlatform
	return failure
}
