package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"sync"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/templatefile"
)

// templateEntry is what a user asks for, in flags or on a line of a list. With File, the other fields override the file's.
type templateEntry struct {
	Name string `json:"name"`
	File string `json:"file"`
	templatefile.Template
}

func (e templateEntry) sources() (n int) {
	for _, given := range []string{e.File, e.Image, e.Dockerfile, e.From} {
		if given != "" {
			n++
		}
	}
	return n
}

// templatePlan is a valid request, and the layers that the store must have before it is made.
type templatePlan struct {
	request api.TemplateRequest
	uploads []layerUpload
}

type layerUpload struct {
	source.Layer
	what string
}

// templateBuilder turns entries into templates. It is safe for concurrent use.
type templateBuilder struct {
	client  *api.Client
	arch    string
	noCache bool

	// contexts has a func() (source.Layer, error) for each contextKey, so that a shared context is hashed once.
	contexts sync.Map
	// uploading has a *sync.Mutex for each digest, so that a shared layer is sent once.
	uploading sync.Map
}

func (b *templateBuilder) addFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&b.noCache, "no-cache", false, "run every step again, and read a registry's layers again")
	cmd.Flags().StringVar(&b.arch, "arch", runtime.GOARCH, "the nodes' architecture, which a local image must have")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("arch", cobra.FixedCompletions([]string{"amd64", "arm64"}, cobra.ShellCompDirectiveNoFileComp)))
}

// plan reads what an entry names on this machine, and makes no call.
func (b *templateBuilder) plan(ctx context.Context, entry templateEntry) (templatePlan, error) {
	var plan templatePlan
	// A path may name a pipe, or a very large directory.
	err := interruptible(ctx, func() (err error) {
		plan, err = b.read(ctx, entry)
		return err
	})
	if err != nil {
		return templatePlan{}, err
	}
	plan.request.NoCache = b.noCache
	return plan, plan.request.Validate()
}

func (b *templateBuilder) read(ctx context.Context, entry templateEntry) (templatePlan, error) {
	t := entry.Template
	if entry.File != "" {
		file, err := templatefile.Read(entry.File)
		if err != nil {
			return templatePlan{}, err
		}
		t = file.With(t)
	}
	plan := templatePlan{request: t.Request(entry.Name)}
	err := t.Validate()
	switch {
	case err != nil:
	case t.Dockerfile != "":
		err = b.addDockerfile(&plan, t)
	case source.IsLocal(t.Image):
		err = b.addImage(ctx, &plan, t.Image)
	}
	return plan, err
}

func (b *templateBuilder) addImage(ctx context.Context, plan *templatePlan, reference string) error {
	img, err := source.OpenLocal(ctx, reference, b.arch)
	if err != nil {
		return err
	}
	c := img.Config
	upload := &api.Upload{Config: api.ImageConfig{Env: c.Env, User: c.User, WorkDir: c.WorkDir, Shell: c.Shell, Entrypoint: c.Entrypoint, Cmd: c.Cmd}}
	for i, layer := range img.Layers {
		upload.Layers = append(upload.Layers, layer.Digest)
		plan.uploads = append(plan.uploads, layerUpload{layer, fmt.Sprintf("Layer %d of %d", i+1, len(img.Layers))})
	}
	plan.request.Upload = upload
	return nil
}

// readsContext errs towards yes, for a line in a heredoc or a COPY --from.
var readsContext = regexp.MustCompile(`(?im)^[\s\p{Z}]*(copy|add)\b`)

func (b *templateBuilder) addDockerfile(plan *templatePlan, t templatefile.Template) error {
	path := t.Dockerfile
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "Dockerfile")
	}
	text, err := readDockerfile(path)
	if err != nil {
		return err
	}
	// The server checks too, but only after the upload, and after JSON has replaced bytes that are not UTF-8.
	if err := build.Check(text); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	plan.request.Dockerfile = &api.Dockerfile{Text: text, Args: t.Args, Target: t.Target}
	if !readsContext.MatchString(text) {
		return nil
	}
	key := contextKey{dir: cmp.Or(t.Context, filepath.Dir(path))}
	if _, err := os.Stat(path + ".dockerignore"); !errors.Is(err, os.ErrNotExist) {
		key.dockerfile = path
	}
	hash, _ := b.contexts.LoadOrStore(key, sync.OnceValues(key.layer))
	layer, err := hash.(func() (source.Layer, error))()
	plan.request.Dockerfile.Context = layer.Digest
	plan.uploads = append(plan.uploads, layerUpload{layer, "Build context"})
	return err
}

func readDockerfile(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), build.MaxDockerfileBytes+1))
	if len(text) > build.MaxDockerfileBytes {
		return "", fmt.Errorf("%s is larger than %d MiB, which is too much for a Dockerfile", path, build.MaxDockerfileBytes>>20)
	}
	return string(text), err
}

// contextKey names a build context. It has a dockerfile only if that has a list of its own of what to ignore.
type contextKey struct{ dir, dockerfile string }

func (k contextKey) layer() (source.Layer, error) {
	hash := sha256.New()
	var size byteCount
	if err := build.WriteContext(io.MultiWriter(hash, &size), k.dir, k.dockerfile); err != nil {
		return source.Layer{}, err
	}
	return source.Layer{Digest: fmt.Sprintf("sha256:%x", hash.Sum(nil)), Size: int64(size), Open: k.open}, nil
}

// open streams the context. Closing the reader ends the writer.
func (k contextKey) open(context.Context) (io.ReadCloser, error) {
	r, w := io.Pipe()
	go func() { w.CloseWithError(build.WriteContext(w, k.dir, k.dockerfile)) }()
	return r, nil
}

type byteCount int64

func (n *byteCount) Write(p []byte) (int, error) {
	*n += byteCount(len(p))
	return len(p), nil
}
