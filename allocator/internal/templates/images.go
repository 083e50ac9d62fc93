package templates

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// imageName returns the name of the template that stands for an image once it has been leased.
func imageName(canonical string) string {
	name := "image:" + strings.Replace(canonical, "@", ":", 1)
	if api.CheckName("image", name) != nil {
		return fmt.Sprintf("image:%x", sha256.Sum256([]byte(canonical)))
	}
	return name
}

func (c *Catalog) canonical(reference string) (string, error) {
	if err := c.needStore(); err != nil {
		return "", err
	}
	canonical, err := c.config.Registries.Canonical(reference)
	if errors.Is(err, image.ErrInvalid) {
		return "", api.Errorf(api.CodeInvalid, "%v", err)
	}
	if err != nil {
		return "", explain(err)
	}
	return canonical, nil
}

// ResolveImage is Resolve for a reference to a registry, which only its first use calls on.
// If the image is not built by the deadline the error is template_building, and the build goes on.
func (c *Catalog) ResolveImage(ctx context.Context, tenant, reference string, deadline time.Time) (name, digest string, err error) {
	canonical, err := c.canonical(reference)
	if err != nil {
		return "", "", err
	}
	waiting, cancel := context.WithDeadlineCause(context.WithoutCancel(ctx), deadline,
		api.Errorf(api.CodeTemplateBuilding, "the image %s is still being pulled; try again, or raise wait_seconds", canonical))
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	digest, err = c.ensureImage(ctx, waiting, tenant, canonical)
	return imageName(canonical), digest, err
}

// ensureImage looks an image up within ctx. If it has to be built, it waits for that within waiting.
func (c *Catalog) ensureImage(ctx, waiting context.Context, tenant, canonical string) (string, error) {
	name := imageName(canonical)
	if digest, err := c.ledger.Templates.Digest(ctx, tenant, name); !errors.Is(err, ledger.ErrNotFound) {
		return digest, err
	}
	last, err := c.ledger.Builds.Outcome(ctx, tenant, name)
	if err != nil {
		return "", err
	}
	if last.Error != nil && last.Error.Code == api.CodeTemplateFailed && time.Since(last.EndedAt) < c.config.RememberFailure {
		return "", last.Error
	}
	if err := c.CheckStorage(ctx, tenant); err != nil {
		return "", err
	}
	f, err := c.join(job{
		flightID: flightID{tenant, name}, turns: c.pullTurns, unattended: true,
		run: func(ctx context.Context, log *buildLog) (string, error) {
			return c.buildImage(ctx, tenant, canonical, log)
		},
	})
	if err != nil {
		return "", err
	}
	defer c.leave(f)
	select {
	case <-f.done:
		return f.result()
	case <-waiting.Done():
		return "", context.Cause(waiting)
	}
}

// buildImage runs under the build's lock, and writes the name before that is released.
func (c *Catalog) buildImage(ctx context.Context, tenant, canonical string, log *buildLog) (string, error) {
	request := api.TemplateRequest{Name: imageName(canonical), Image: canonical}
	if digest, err := c.ledger.Templates.Digest(ctx, tenant, request.Name); !errors.Is(err, ledger.ErrNotFound) {
		return digest, err
	}
	r := &recipe{TemplateRequest: request, catalog: c, tenant: tenant}
	digest, err := r.make(ctx, log)
	if err != nil {
		return "", err
	}
	_, err = c.name(ctx, ledger.Template{
		Tenant: tenant, Name: request.Name, Digest: digest, Source: r.source(), RequestDigest: request.Digest(),
	})
	return digest, err
}
