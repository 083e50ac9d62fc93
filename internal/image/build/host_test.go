package build_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/store"
)

// host is a build.Host. Its sandboxes are recorders, unless a test gives it real ones.
type host struct {
	store  *store.Store
	bases  map[string]image.Manifest
	cache  map[string]string
	boot   func(ctx context.Context, digest string) (build.Sandbox, error)
	log    bytes.Buffer
	opened int
	live   int
	ran    []api.Program
}

func newHost(t *testing.T) *host {
	s, err := store.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	h := &host{store: s, bases: map[string]image.Manifest{}, cache: map[string]string{}}
	h.boot = func(context.Context, string) (build.Sandbox, error) { return &recorder{host: h}, nil }
	t.Cleanup(func() {
		require.Zero(t, h.live, "sandboxes left open")
		require.NoError(t, s.Close())
	})
	return h
}

func (h *host) Base(_ context.Context, ref string, _ io.Writer) (image.Manifest, error) {
	if m, ok := h.bases[ref]; ok {
		return m, nil
	}
	return image.Manifest{}, &build.Error{Message: "no image " + ref}
}

func (h *host) Open(ctx context.Context, digest string) (build.Sandbox, error) {
	m, err := image.Load(ctx, h.store, digest)
	if err != nil {
		return nil, err
	} else if m.Start != "" || m.Ready != "" || h.live > 0 {
		return nil, errors.New("the sandbox has a start command, or is a second one")
	}
	box, err := h.boot(ctx, digest)
	if err != nil {
		return nil, err
	}
	h.opened++
	h.live++
	return counted{box, h}, nil
}

func (h *host) Cached(_ context.Context, key string) (string, bool, error) {
	digest, ok := h.cache[key]
	return digest, ok, nil
}

func (h *host) Cache(_ context.Context, key, digest string) error {
	h.cache[key] = digest
	return nil
}

// builder begins the counts and the log afresh.
func (h *host) builder() build.Builder {
	h.opened, h.ran = 0, nil
	h.log.Reset()
	return build.Builder{Store: h.store, Host: h, Log: &h.log}
}

func (h *host) try(t *testing.T, text string, context ...entry) (image.Manifest, error) {
	return h.builder().Dockerfile(t.Context(), build.Dockerfile{Text: text, Context: h.context(t, context...)})
}

func (h *host) must(t *testing.T, text string, context ...entry) image.Manifest {
	t.Helper()
	m, err := h.try(t, text, context...)
	require.NoError(t, err, h.log.String())
	return m
}

func (h *host) context(t *testing.T, entries ...entry) *image.Layer {
	if len(entries) == 0 {
		return nil
	}
	layer, err := image.PutLayer(t.Context(), h.store, strings.NewReader(tarOf(entries...)))
	require.NoError(t, err)
	return &layer
}

// files describes what the layers hold, by name.
func (h *host) files(t *testing.T, layers ...image.Layer) map[string]string {
	all := map[string]string{}
	for _, layer := range layers {
		r, err := h.store.Get(t.Context(), layer.Digest)
		require.NoError(t, err)
		maps.Copy(all, describe(t, r))
		require.NoError(t, r.Close())
	}
	return all
}

type counted struct {
	build.Sandbox
	host *host
}

func (c counted) Close(ctx context.Context) error {
	c.host.live--
	return errors.Join(ctx.Err(), c.Sandbox.Close(ctx))
}

// recorder is a sandbox that looks empty. Its diff is what was written to it, or a new file after a command.
type recorder struct {
	host *host
	diff string
}

func (r *recorder) Run(_ context.Context, p api.Program, _ io.Writer) (int, error) {
	r.host.ran, r.diff = append(r.host.ran, p), tarOf(regular("ran", rand.Text()))
	return 0, nil
}

func (r *recorder) WriteArchive(_ context.Context, _ string, archive io.Reader) error {
	data, err := io.ReadAll(archive)
	r.diff = string(data)
	return err
}

func (*recorder) ReadArchive(context.Context, string) (io.ReadCloser, error) {
	return nil, api.Errorf(api.CodeNotFound, "no such file")
}

func (r *recorder) Diff(context.Context) (io.ReadCloser, error) {
	return io.NopCloser(strings.NewReader(r.diff)), nil
}

func (*recorder) Close(context.Context) error { return nil }

type entry struct {
	tar.Header
	body string
}

func regular(name, body string) entry {
	return entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(body))}, body}
}

func directory(name string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

func symlink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

func hardLink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target}}
}

func (e entry) mode(mode int64) entry {
	e.Mode = mode
	return e
}

func (e entry) owner(id int) entry {
	e.Uid, e.Gid = id, id
	return e
}

func tarOf(entries ...entry) string {
	var archive strings.Builder
	w := tar.NewWriter(&archive)
	for _, e := range entries {
		if err := w.WriteHeader(&e.Header); err != nil {
			panic(err)
		}
		io.WriteString(w, e.body)
	}
	w.Close()
	return archive.String()
}

func describe(t require.TestingT, r io.Reader) map[string]string {
	files := map[string]string{}
	for archive := tar.NewReader(r); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		require.NoError(t, err)
		body, err := io.ReadAll(archive)
		require.NoError(t, err)
		text := fmt.Sprintf("%o %d:%d %s", h.Mode, h.Uid, h.Gid, body)
		switch h.Typeflag {
		case tar.TypeDir:
			text += "dir"
		case tar.TypeSymlink:
			text = "-> " + h.Linkname
		case tar.TypeLink:
			text = "= " + h.Linkname
		}
		files[strings.TrimSuffix(h.Name, "/")] = text
	}
}

func names(files map[string]string) string {
	return strings.Join(slices.Sorted(maps.Keys(files)), " ")
}

func requireRefusal(t *testing.T, err error, line int, message string) {
	t.Helper()
	var e *build.Error
	require.ErrorAs(t, err, &e)
	require.Contains(t, e.Message, message)
	require.Equal(t, line, e.Line, e.Message)
}
