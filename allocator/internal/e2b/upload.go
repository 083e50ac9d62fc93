package e2b

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/steps"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// buildFiles takes the files of COPY steps. They go straight to the catalog, since the native API wants
// a digest before an upload, and cannot read a layer back.
type buildFiles struct {
	records *ledger.E2B
	// store may be nil.
	store   *store.Store
	catalog *templates.Catalog
	tenants *tenants.Directory
	signer  signer
}

// linkLife is how long an upload may take to begin.
const linkLife = time.Hour

var (
	hashPattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

	errNoStore = api.Errorf(api.CodeUnsatisfiable, "this allocator has no store for templates; the operator must give it --store")
)

// uploaded returns the digest of the layer that has a hash's files, or not_found. It renews the
// layer's age, so that no collection removes it before the build.
func (f *buildFiles) uploaded(ctx context.Context, tenant, hash string) (string, error) {
	if f.store == nil {
		return "", errNoStore
	}
	if !hashPattern.MatchString(hash) {
		return "", api.Errorf(api.CodeInvalid, "the hash of a step's files must be 64 hex digits, not %.80q", hash)
	}
	record, err := f.records.Files(ctx, tenant, hash)
	if err == nil {
		_, err = image.FindLayer(ctx, f.store, record.Digest)
	}
	if errors.Is(err, ledger.ErrNotFound) || errors.Is(err, store.ErrNotFound) {
		return "", api.Errorf(api.CodeNotFound, "no files have been uploaded under the hash %s", hash)
	}
	if err == nil && time.Since(record.UpdatedAt) > linkLife { // so that no sweep comes between this and the build
		err = f.records.SetFiles(ctx, tenant, hash, record.Digest)
	}
	return record.Digest, err
}

// uploadLink gives a URL even for files that are present, since a client may be told to upload anyway.
func (f *buildFiles) uploadLink(c call) (int, any, error) {
	hash := c.PathValue("hash")
	_, err := f.uploaded(c.Context(), c.caller.Tenant, hash)
	if err != nil && api.CodeOf(err) != api.CodeNotFound {
		return 0, nil, err
	}
	grant := f.signer.signFor(c.caller, forUpload, hash, strconv.FormatInt(time.Now().Add(linkLife).Unix(), 10))
	link := url.URL{Scheme: "http", Host: c.Host, Path: c.URL.Path, RawPath: c.URL.RawPath, RawQuery: "grant=" + grant}
	if c.TLS != nil || c.Header.Get("X-Forwarded-Proto") == "https" {
		link.Scheme = "https"
	}
	return http.StatusCreated, map[string]any{"present": err == nil, "url": link.String()}, nil
}

func (f *buildFiles) upload(w http.ResponseWriter, r *http.Request) error {
	caller, grant, ok := f.signer.openFor(forUpload, r.URL.Query().Get("grant"), 2)
	if !ok || grant[0] != r.PathValue("hash") {
		return api.Errorf(api.CodeUnauthorized, "this is not a URL that was given out for these files")
	}
	if until, _ := strconv.ParseInt(grant[1], 10, 64); time.Now().Unix() > until {
		return api.Errorf(api.CodeUnauthorized, "the upload's URL has expired; build again")
	}
	if _, err := f.tenants.Allow(r.Context(), caller, api.ScopeTemplates); err != nil {
		return err
	}
	layer, err := f.catalog.AddLayer(r.Context(), caller.Tenant, http.MaxBytesReader(w, r.Body, api.MaxLayerBytes))
	if err != nil {
		return err
	}
	return f.records.SetFiles(r.Context(), caller.Tenant, grant[0], layer.Digest)
}

// storeContext joins the uploads of a build, whose digests are given by hash, and returns the digest of the whole.
func (f *buildFiles) storeContext(ctx context.Context, tenant string, all []steps.Step, uploads map[string]string) (string, error) {
	r, w := io.Pipe()
	written := make(chan error, 1)
	go func() {
		err := steps.WriteContext(w, all, func(hash string) (io.ReadCloser, error) { return f.store.Get(ctx, uploads[hash]) })
		written <- err
		w.CloseWithError(err)
	}()
	layer, err := f.catalog.AddLayer(ctx, tenant, r)
	_ = r.Close()
	if cause := <-written; !errors.Is(cause, io.ErrClosedPipe) {
		err = cmp.Or(cause, err)
	}
	if errors.Is(err, image.ErrInvalid) {
		err = api.Errorf(api.CodeInvalid, "the files are refused: %v", err)
	}
	return layer.Digest, err
}
