package allocator_test

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/store"
)

// workshop is a cluster with a real store and a real registry, and a node that pretends to run build steps.
type workshop struct {
	*cluster
	store *store.Store
	node  *simNode
	// hub is the registry's address.
	hub string

	mu sync.Mutex
	// counts has how often each path was fetched from the registry, and each command run.
	counts map[string]int
	// gates hold up the paths that end in a key, and the commands that equal one.
	gates    map[string]chan struct{}
	commands map[string]string // the last, by lease
}

func newWorkshop(t *testing.T) *workshop {
	w := &workshop{cluster: newCluster(t), counts: map[string]int{}, gates: map[string]chan struct{}{}, commands: map[string]string{}}
	var err error
	w.store, err = store.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	require.NoError(t, w.ledger.Templates.Delete(t.Context(), api.DefaultTenant, "org/big:1.0"))
	base, err := image.ImportTar(t.Context(), w.store, bytes.NewReader(tarOf("base")), image.Manifest{Env: []string{"A=1", "B=2"}})
	require.NoError(t, err)
	for _, tenant := range []string{api.DefaultTenant, "other"} {
		require.NoError(t, w.ledger.Templates.Delete(t.Context(), tenant, "base"))
		require.NoError(t, w.ledger.Templates.SetDigest(t.Context(), tenant, "base", base))
	}
	hub := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		switch {
		case strings.Contains(r.URL.Path, "/private/"):
			out.WriteHeader(http.StatusUnauthorized)
		case r.Method != http.MethodGet || w.pass(r.Context(), r.URL.Path[strings.LastIndex(r.URL.Path, "/")+1:]):
			hub.ServeHTTP(out, r)
		}
	}))
	t.Cleanup(server.Close)
	w.hub = server.Listener.Addr().String()
	w.node = w.addNode("n1", 32)
	w.node.change(func() { w.node.guest = w.guest })
	return w
}

// caller is an allocator with a store, and the Go client for it.
type caller struct {
	front
	api *api.Client
}

func (w *workshop) open(config templates.Config) caller {
	var err error
	config.Store, config.PollEvery = w.store, 10*time.Millisecond
	config.Registries, err = source.NewRegistries(source.RegistryConfig{Allow: []string{w.hub}})
	require.NoError(w.t, err)
	return callerOf(w.addAllocator(allocator.Config{Templates: config}))
}

func (w *workshop) openWithPool(config templates.Config) caller {
	config.BuildPool = cmp.Or(config.BuildPool, api.DefaultPool)
	return w.open(config)
}

func callerOf(f front) caller {
	client, err := api.NewClient(api.Config{Addr: f.url, Token: f.token, HTTPClient: f.client, RetryFor: -1})
	require.NoError(f.t, err)
	return caller{f, client}
}

func (c caller) build(request api.TemplateRequest) api.Template {
	c.t.Helper()
	var log strings.Builder
	template, err := c.api.BuildTemplate(c.ctx, request, &log)
	require.NoError(c.t, err, log.String())
	return template
}

func (c caller) failsToBuild(request api.TemplateRequest, code api.Code, mentions string) {
	c.t.Helper()
	_, err := c.api.BuildTemplate(c.ctx, request, nil)
	require.ErrorContains(c.t, err, mentions)
	require.Equal(c.t, code, api.CodeOf(err), err)
}

type built struct {
	api.Template
	err error
}

// startBuild returns once the build's log has mentioned something.
func (c caller) startBuild(ctx context.Context, request api.TemplateRequest, mention string) <-chan built {
	c.t.Helper()
	done, log := make(chan built, 1), &watchedLog{mention: mention, seen: make(chan struct{})}
	go func() {
		template, err := c.api.BuildTemplate(ctx, request, log)
		done <- built{template, err}
	}()
	select {
	case <-log.seen:
	case early := <-done:
		c.t.Fatalf("the build ended (%v) before its log said %q: %s", early.err, mention, log.text)
	}
	return done
}

type watchedLog struct {
	text, mention string
	seen          chan struct{}
}

func (l *watchedLog) Write(p []byte) (int, error) {
	before := strings.Contains(l.text, l.mention)
	if l.text += string(p); !before && strings.Contains(l.text, l.mention) {
		close(l.seen)
	}
	return len(p), nil
}

func tarOf(file string) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	_ = w.WriteHeader(&tar.Header{Name: file, Mode: 0o644})
	_ = w.Close()
	return b.Bytes()
}

func digestOf(content []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(content)) }

// push puts an image of one file in the registry, and returns its reference and its layer's digest.
func (w *workshop) push(repository, file string) (reference, layer string) {
	img, err := mutate.AppendLayers(empty.Image, static.NewLayer(tarOf(file), types.OCIUncompressedLayer))
	require.NoError(w.t, err)
	img, err = mutate.Config(img, v1.Config{Env: []string{"PATH=/opt/x"}, User: "nobody", WorkingDir: "/app"})
	require.NoError(w.t, err)
	ref, err := name.ParseReference(w.hub + "/" + repository)
	require.NoError(w.t, err)
	require.NoError(w.t, remote.Write(ref, img))
	return ref.String(), digestOf(tarOf(file))
}

// hold keeps a download or a command from ending until release is called.
func (w *workshop) hold(what string) (release func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	gate := make(chan struct{})
	w.gates[what] = gate
	return func() { close(gate) }
}

func (w *workshop) pass(ctx context.Context, what string) bool {
	w.mu.Lock()
	w.counts[what]++
	gate := w.gates[what]
	w.mu.Unlock()
	if gate != nil {
		select {
		case <-gate:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

func (w *workshop) count(what string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.counts[what]
}

// guest gives a command the effect of making a file of its name. Some names do more.
func (w *workshop) guest(out http.ResponseWriter, r *http.Request) {
	id := r.PathValue("id")
	w.mu.Lock()
	command := w.commands[id]
	w.mu.Unlock()
	disturb := func() {
		w.node.change(func() { w.node.leases[id].Disturbed = []string{api.DisturbedNodeOutOfDisk} })
	}
	switch route := r.URL.Path[strings.LastIndex(r.URL.Path, "/")+1:]; route {
	case "processes":
		var request api.ProcessRequest
		_ = json.NewDecoder(r.Body).Decode(&request)
		if command = request.Command; command == "" {
			command = request.Argv[len(request.Argv)-1]
		}
		w.mu.Lock()
		w.commands[id] = command
		w.mu.Unlock()
		httpio.Reply(out, http.StatusCreated, api.Process{ID: "p"})
	case "output":
		events := json.NewEncoder(out)
		// The é is cut in two.
		for offset, data := range [][]byte{{0xc3}, append([]byte{0xa9}, " ran "+command+"\n"...)} {
			_ = events.Encode(api.OutputEvent{Stream: "stdout", Offset: int64(offset), Data: data})
			_ = http.NewResponseController(out).Flush()
		}
		if !w.pass(r.Context(), command) {
			return
		}
		exit := api.ProcessExit{}
		switch {
		case command == "fail":
			exit.ExitCode = 3
		case command == "disturbed", command == "disturbed-once" && w.count(command) == 1:
			disturb()
		case command == "lost-once" && w.count(command) == 1:
			w.node.end(id, api.ReasonDrained)
		}
		_ = events.Encode(api.OutputEvent{Exit: &exit})
	case "archive": // Every path is an empty directory.
		_ = tar.NewWriter(out).WriteHeader(&tar.Header{Name: "./", Typeflag: tar.TypeDir, Mode: 0o755})
	case "diff":
		if command == "disturbed-late" || command == "disturbed-and-full" {
			disturb()
		}
		if command == "fill-disk" || command == "disturbed-and-full" {
			httpio.Fail(out, &api.Error{Code: api.CodeTooLarge, Message: "no space left on device", Fault: api.FaultGuest})
			return
		}
		_, _ = out.Write(tarOf(command))
	default:
		w.pass(r.Context(), route)
		httpio.Reply(out, http.StatusOK, api.ExecResult{Disturbed: []string{}})
	}
}

func setup(name string, commands ...string) api.TemplateRequest {
	return api.TemplateRequest{Name: name, From: "base", Setup: commands}
}
