package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
)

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
