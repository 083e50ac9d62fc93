package build_test

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// newRealHost has gVisor's sandboxes, and the template base.
func newRealHost(t *testing.T) *host {
	h, ctx := newHost(t), t.Context()
	dir, err := toolchain.BaseRoot(ctx)
	require.NoError(t, err)
	digest, err := image.ImportDir(ctx, h.store, dir, image.Manifest{Env: toolchain.BaseEnv, Start: "touch /started", Ready: "true"})
	require.NoError(t, err)
	h.bases["base"], err = image.Load(ctx, h.store, digest)
	require.NoError(t, err)

	cache, err := image.OpenCache(t.TempDir(), h.store, 0, hclog.NewNullLogger())
	require.NoError(t, err)
	agent := filepath.Join(toolchaintest.Binaries(t, "paddock-guest"), "paddock-guest")
	runtime, err := gvisor.New(gvisor.Config{Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: agent, Dir: t.TempDir()})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(runtime.Close(), cache.Close())) })

	h.boot = func(ctx context.Context, digest string) (build.Sandbox, error) {
		root, err := cache.Acquire(ctx, digest)
		if err != nil {
			return nil, err
		}
		box, err := runtime.Boot(ctx, sandbox.Spec{
			ID: strings.ToLower(rand.Text()), Layers: root.Layers, Weight: 100,
			Shape: sandbox.Shape{VCPUs: 1, MemoryMB: 256, DiskMB: 64, Processes: 256},
		})
		if err != nil {
			return nil, err
		}
		b := &realSandbox{box: box, root: root}
		stream, err := box.Channel()
		if err == nil {
			b.client, err = guest.Connect(ctx, stream)
		}
		if err != nil {
			return nil, errors.Join(err, box.Kill(context.WithoutCancel(ctx)))
		}
		return b, nil
	}
	return h
}

type realSandbox struct {
	box    sandbox.Sandbox
	root   *image.Root
	client *guest.Client
}

func (b *realSandbox) Run(ctx context.Context, p api.Program, output io.Writer) (int, error) {
	c := guest.Command{ID: "step", Argv: p.Argv, Script: p.Command, Dir: p.Cwd, User: p.User, MergeStderr: p.MergeStderr, MaxOutput: 1 << 20}
	for name, value := range p.Env {
		c.Env = append(c.Env, name+"="+value)
	}
	if _, err := b.client.Start(ctx, c); err != nil {
		return 0, asAPI(err)
	}
	exit, err := b.client.Output(ctx, c.ID, api.Offsets{}, func(chunk guest.Chunk) error {
		_, err := output.Write(chunk.Data)
		return err
	})
	return exit.Code, err
}

func (b *realSandbox) WriteArchive(ctx context.Context, path string, archive io.Reader) error {
	return asAPI(b.client.WriteArchive(ctx, guest.File{Path: path}, archive))
}

func (b *realSandbox) ReadArchive(ctx context.Context, path string) (io.ReadCloser, error) {
	r, err := b.client.ReadArchive(ctx, guest.File{Path: path}, api.MaxFileBytes)
	return r, asAPI(err)
}

func (b *realSandbox) Diff(ctx context.Context) (io.ReadCloser, error) {
	if err := b.client.KillAll(ctx); err != nil {
		return nil, err
	}
	r, w := io.Pipe()
	go func() { w.CloseWithError(b.box.Diff(ctx, w)) }()
	return r, nil
}

func (b *realSandbox) Close(ctx context.Context) error {
	defer b.root.Release()
	b.client.Close()
	return b.box.Kill(ctx)
}

func asAPI(err error) error {
	if e, ok := errors.AsType[*guest.Error](err); ok && e.Kind == guest.KindNotFound {
		return api.Errorf(api.CodeNotFound, "%s", e.Message)
	} else if ok {
		return api.Errorf(api.CodeInvalid, "%s", e.Message)
	}
	return err
}
