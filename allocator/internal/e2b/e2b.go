// Package e2b serves the protocol of E2B's SDKs on top of the native API.
//
// A sandbox is a lease with the same id, and what E2B knows of it beyond that is in its labels.
// Access tokens are signed and not stored, and name the API token that they were given to. Only template
// builds leave records, because clients poll them through any allocator. Package envd serves the calls
// that go into a sandbox.
package e2b

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// DefaultImageKey is the key of a sandbox's metadata that names an image, unless the operator chooses another.
const DefaultImageKey = "paddock.image"

// Native is the API that a Front translates onto.
type Native interface {
	// Caller returns whose token this is, or fails with api.CodeUnauthorized.
	Caller(ctx context.Context, token string) (tenants.Caller, error)
	// Client returns a client that calls for a caller, within its scopes, and repeats no call.
	Client(tenants.Caller) *api.Client
}

// Config is what a Front needs. All allocators of a cluster must have the same.
type Config struct {
	Native  Native
	Ledger  *ledger.Ledger
	Tenants *tenants.Directory
	// Catalog takes the files of builds.
	Catalog *templates.Catalog
	// Store may be nil. Nothing is then built.
	Store  *store.Store
	Logger hclog.Logger

	// Secret signs access tokens. It must not be empty.
	Secret string
	// Pool has the default tenant's sandboxes whose metadata names no other.
	Pool string
	// ImageKey is the key of a sandbox's metadata that names its image.
	ImageKey string
	// Domain, as HOST[:PORT], puts ports at PORT-ID.HOST. Without it no port is public.
	Domain string
}

// poolOf returns the pool of a tenant's sandboxes whose metadata names none.
func (c Config) poolOf(tenant string) string {
	if tenant == api.DefaultTenant {
		return c.Pool
	}
	return api.DefaultPoolOf(tenant)
}

// Front is E2B's protocol as an http.Handler. It serves sandboxes and their ports itself, and has parts for the rest.
type Front struct {
	config  Config
	next    http.Handler
	control *http.ServeMux
	signer  signer
	access  *access
	refs    templateRefs
	files   *buildFiles
	builder *builder
	// stop ends the work that outlives a request.
	stop context.CancelFunc
}

// New returns a Front that passes the requests of other protocols on to next.
func New(config Config, next http.Handler) *Front {
	config.Pool = cmp.Or(config.Pool, api.DefaultPool)
	config.ImageKey = cmp.Or(config.ImageKey, DefaultImageKey)
	running, stop := context.WithCancel(context.Background())
	f := &Front{config: config, next: next, signer: newSigner(config.Secret), refs: templateRefs{config.Ledger}, stop: stop}
	f.access = &access{
		native: config.Native, tenants: config.Tenants, signer: f.signer,
		all: newCredentialList(func() ([]credential, error) { return listCredentials(running, config.Ledger) }),
	}
	f.files = &buildFiles{records: config.Ledger.E2B, store: config.Store, catalog: config.Catalog, tenants: config.Tenants, signer: f.signer}
	f.builder = &builder{records: config.Ledger.E2B, logger: config.Logger, files: f.files, refs: f.refs, poolOf: config.poolOf, jobs: newJobGroup()}
	f.control = f.routes()
	return f
}

// Close fails the builds that this allocator runs, so that their clients need not wait to find out.
func (f *Front) Close() {
	f.stop()
	f.builder.jobs.close()
}

func (f *Front) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if to, ok := f.addressOfHost(r.Host); ok {
		f.serveInside(w, r, to)
		return
	}
	first, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	to := address{id: r.Header.Get(sandboxHeader), port: cmp.Or(r.Header.Get(portHeader), envdPort)}
	switch {
	case strings.HasPrefix(r.URL.Path, "/v1/leases/"): // Its route to ports passes any header on.
		f.next.ServeHTTP(w, r)
	case to.id != "", envd.Serves(r.URL.Path), first == "health" && r.Header.Get(accessHeader) != "":
		f.serveInside(w, r, to)
	case controlRoots[first]:
		f.control.ServeHTTP(w, r)
	default:
		f.next.ServeHTTP(w, r)
	}
}
