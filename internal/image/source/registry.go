package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/hashicorp/go-cleanhttp"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store/stall"
)

// RegistryConfig is the operator's settings for registries.
type RegistryConfig struct {
	// Allow lists registries (docker.io, registry.internal:5000) or paths in them (ghcr.io/team).
	// Empty allows all. An allowed registry is trusted to redirect to its storage and token service.
	Allow []string
	// Insecure lists the registries that may be reached over plain HTTP. Those on loopback always may.
	Insecure []string
	// Arch is the nodes' architecture as Go names it. The default is this program's.
	Arch string
}

// Registries opens images in registries, with the logins in Docker's config.json (under
// $DOCKER_CONFIG or ~/.docker) or Podman's auth.json. It is safe for concurrent use.
type Registries struct {
	allow     []string // each ends in a slash, as do the insecure
	insecure  []string
	arch      string
	transport http.RoundTripper
}

// NewRegistries makes no call.
func NewRegistries(config RegistryConfig) (*Registries, error) {
	allow, err := prefixes("allowed", config.Allow)
	if err != nil {
		return nil, err
	}
	insecure, err := prefixes("insecure", config.Insecure)
	if err != nil {
		return nil, err
	}
	return &Registries{allow: allow, insecure: insecure, arch: config.Arch, transport: newTransport()}, nil
}

func prefixes(list string, entries []string) ([]string, error) {
	var out []string
	for _, entry := range entries {
		host, path, _ := strings.Cut(strings.ToLower(strings.TrimSuffix(entry, "/")), "/")
		registry, err := name.NewRegistry(host, name.StrictValidation)
		if err != nil || strings.ContainsAny(path, ":@") || strings.ContainsAny(entry, "* ") || strings.Contains(entry, "//") {
			return nil, fmt.Errorf("%s registry %q must be HOST[:PORT][/PATH], with no scheme, tag or wildcard", list, entry)
		}
		out = append(out, strings.TrimSuffix(registry.Name()+"/"+path, "/")+"/")
	}
	return out, nil
}

func listed(prefixes []string, repo name.Repository) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(strings.ToLower(repo.Name())+"/", prefix) })
}

// Canonical returns the one spelling of a reference, so that python and docker.io/library/python:latest
// can share a template. It makes no call, and returns image.ErrInvalid or ErrNotAllowed as Open would.
func (r *Registries) Canonical(reference string) (string, error) {
	ref, err := r.parse(reference)
	if err != nil {
		return "", err
	}
	return ref.Name(), nil
}

func (r *Registries) parse(reference string) (name.Reference, error) {
	if IsLocal(reference) {
		return nil, invalid("%.200q names a path, which only the CLI reads: use `paddock template build NAME --image`", reference)
	}
	// The parser would take the dots of ./dir for a registry's host.
	if strings.HasPrefix(reference, ".") || strings.HasPrefix(reference, "/") {
		return nil, invalid("%.200q is a path, not an image in a registry: give `paddock template build` oci:DIR, docker-archive:FILE or rootfs:DIR", reference)
	}
	ref, err := name.ParseReference(reference)
	// The parser lets dots through that would climb out of an allowed path.
	if err != nil || slices.ContainsFunc(strings.Split(ref.Context().RepositoryStr()+"/"+ref.Identifier(), "/"), func(part string) bool { return part == "" || part[0] == '.' }) {
		return nil, invalid("%.200q is not a reference of the form [REGISTRY/]NAME[:TAG][@DIGEST], with NAME in lower case", reference)
	}
	if len(r.allow) > 0 && !listed(r.allow, ref.Context()) {
		return nil, fmt.Errorf("%w: %s is outside those that the operator lists (%s)", ErrNotAllowed, ref.Context().Name(), strings.Join(r.allow, ", "))
	}
	if listed(r.insecure, ref.Context()) {
		return name.ParseReference(reference, name.Insecure)
	}
	return ref, nil
}

// Open reads an image's manifest and config. Answers of 429 and 5xx are retried for about half a
// minute, or as Retry-After asks. Errors wrap one of this package's, or image.ErrInvalid.
func (r *Registries) Open(ctx context.Context, reference string) (*Image, error) {
	ref, err := r.parse(reference)
	if err != nil {
		return nil, err
	}
	img, err := r.open(ctx, ref)
	if err != nil {
		return nil, fmt.Errorf("pull %s: %w", reference, err)
	}
	return img, nil
}

func (r *Registries) open(ctx context.Context, ref name.Reference) (*Image, error) {
	repo := &remoteRepository{name: ref.Context()}
	login, err := authn.Resolve(ctx, authn.DefaultKeychain, repo.name)
	if err != nil {
		return nil, fmt.Errorf("%w: Docker's credentials could not be read: %w", ErrLogin, err)
	}
	repo.anonymous = login == authn.Anonymous
	through := r.transport
	if !listed(r.insecure, repo.name) && !loopback(repo.name.RegistryStr()) {
		through = httpsOnly{through}
	}
	// The transport does the retrying, since it honours Retry-After.
	repo.puller, err = remote.NewPuller(remote.WithAuth(login), remote.WithTransport(through), remote.WithUserAgent("paddock"),
		remote.WithRetryStatusCodes(), remote.WithRetryPredicate(func(error) bool { return false }))
	if err != nil {
		return nil, err
	}
	document, err := repo.get(ctx, ref)
	if err != nil {
		return nil, err
	}
	return resolve(ctx, repo, document, r.arch)
}

func loopback(registry string) bool {
	host := (&url.URL{Host: registry}).Hostname()
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && addr.IsLoopback()
}

type remoteRepository struct {
	name      name.Repository
	puller    *remote.Puller
	anonymous bool
}

func (r *remoteRepository) get(ctx context.Context, ref name.Reference) ([]byte, error) {
	found, err := r.puller.Get(ctx, ref)
	if err != nil {
		return nil, r.explain(ctx, err, fmt.Errorf("%w: the registry has no %s: check its name and tag", ErrNotFound, ref.Name()))
	}
	return found.Manifest, nil
}

func (r *remoteRepository) manifest(ctx context.Context, digest v1.Hash) ([]byte, error) {
	return r.get(ctx, r.name.Digest(digest.String()))
}

func (r *remoteRepository) blob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	missing := fmt.Errorf("%w: the registry lacks its part %s: push it again", image.ErrInvalid, digest)
	layer, err := r.puller.Layer(ctx, r.name.Digest(digest.String()))
	if err != nil {
		return nil, r.explain(ctx, err, missing)
	}
	body, err := layer.Compressed()
	if err != nil {
		return nil, r.explain(ctx, err, missing)
	}
	return download{body, ctx}, nil
}

// explain turns the library's error into one of this package's. For a 404 it returns missing.
func (r *remoteRepository) explain(ctx context.Context, err, missing error) error {
	status, host := 0, r.name.RegistryStr()
	if answer, ok := errors.AsType[*transport.Error](err); ok {
		status = answer.StatusCode
	}
	denied := status == http.StatusUnauthorized || status == http.StatusForbidden
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case status == http.StatusNotFound:
		return missing
	// Large registries answer for a missing repository as they do for a private one.
	case denied && r.anonymous:
		return fmt.Errorf("%w: the image is private or does not exist, and the server has no login for %s: check the name, or run `docker login` there", ErrLogin, host)
	case denied:
		return fmt.Errorf("%w: the server's login for %s is wrong, or may not read this image: run `docker login` there again", ErrLogin, host)
	case status == http.StatusTooManyRequests:
		return fmt.Errorf("%w: %s limits the rate of pulls: log in, use a mirror or try later", ErrUnavailable, host)
	case status == http.StatusBadRequest:
		return invalid("the registry refused the request: %v", err)
	}
	return fmt.Errorf("%w: %s", ErrUnavailable, plain(err.Error()))
}

// errCut marks a download that is worth starting again at once.
var errCut = fmt.Errorf("%w: the download broke off", ErrUnavailable)

type download struct {
	io.ReadCloser
	ctx context.Context
}

func (d download) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	switch {
	case err == nil || err == io.EOF: // A wrapped io.EOF is a failure, not the end.
		return n, err
	case d.ctx.Err() != nil:
		return n, d.ctx.Err()
	}
	return n, fmt.Errorf("%w: %s", errCut, plain(err.Error()))
}

const (
	retries   = 7
	firstWait = 200 * time.Millisecond
	// longestWait caps Retry-After, which may name the next day.
	longestWait = time.Minute
)

// newTransport returns a transport that retries, and leaves redirects to its caller to judge.
func newTransport() http.RoundTripper {
	base := cleanhttp.DefaultPooledTransport()
	stall.Guard(base, stall.Limit)
	return &retryablehttp.RoundTripper{Client: &retryablehttp.Client{
		HTTPClient: &http.Client{
			Transport:     base,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		RetryMax:     retries,
		RetryWaitMin: firstWait,
		RetryWaitMax: longestWait,
		CheckRetry:   worthRetrying,
		Backoff:      backoff,
		ErrorHandler: retryablehttp.PassthroughErrorHandler,
	}}
}

func worthRetrying(ctx context.Context, response *http.Response, err error) (bool, error) {
	if ctx.Err() != nil {
		return false, nil
	}
	if err != nil {
		return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET), nil
	}
	status := response.StatusCode
	return status == http.StatusTooManyRequests || status == http.StatusRequestTimeout || status >= 500 && status != http.StatusNotImplemented, nil
}

// backoff spreads out the many pulls of a data set that were turned away together.
func backoff(least, most time.Duration, attempt int, response *http.Response) time.Duration {
	wait := max(0, min(retryablehttp.DefaultBackoff(least, most, attempt, response), most))
	return wait + rand.N(wait/4+1)
}

// httpsOnly stops the library from falling back to HTTP, as it would for any private address.
type httpsOnly struct{ next http.RoundTripper }

func (t httpsOnly) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, fmt.Errorf("plain HTTP to %s needs the operator to list the registry as insecure", req.URL.Host)
	}
	return t.next.RoundTrip(req)
}
