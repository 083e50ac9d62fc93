// Package templatebuild has a cluster build templates from what is on the user's machine: one at a
// time with a Builder, or a whole list with Import. It reads the local files and uploads those that the
// cluster lacks; the build itself runs in the cluster.
package templatebuild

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
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/templatefile"
)

// Entry is what a user asks for, in flags or on a line of a list. With File, the other fields override the file's.
type Entry struct {
	Name string `json:"name"`
	File string `json:"file"`
	templatefile.Template
}

// Sources counts the sources that e names. A valid entry has one.
func (e Entry) Sources() (n int) {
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

// Builder turns entries into templates. It is safe for concurrent use.
type Builder struct {
	Client *api.Client
	// Arch is the nodes' architecture, which a local image must have.
	Arch string
	// NoCache has every step run again.
	NoCache bool

	// contexts has a func() (source.Layer, error) for each contextKey, so that a shared context is hashed once.
	contexts sync.Map
	// uploading has a *sync.Mutex for each digest, so that a shared layer is sent once.
	uploading sync.Map
}

// Build makes one template, and writes the progress to log. Mistakes in the entry's File give a
// *templatefile.FileError.
func (b *Builder) Build(ctx context.Context, entry Entry, log io.Writer) (api.Template, error) {
	plan, err := b.plan(ctx, entry)
	if err != nil {
		return api.Template{}, err
	}
	return b.build(ctx, plan, log)
}

// plan reads what an entry names on this machine, and makes no call.
func (b *Builder) plan(ctx context.Context, entry Entry) (templatePlan, error) {
	// A path may name a pipe, or a very large directory.
	plan, err := console.Interruptible(ctx, func() (templatePlan, error) { return b.read(ctx, entry) })
	if err != nil {
		return plan, err
	}
	plan.request.NoCache = b.NoCache
	return plan, plan.request.Validate()
}

func (b *Builder) read(ctx context.Context, entry Entry) (templatePlan, error) {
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

func (b *Builder) addImage(ctx context.Context, plan *templatePlan, reference string) error {
	img, err := source.OpenLocal(ctx, reference, b.Arch)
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

func (b *Builder) addDockerfile(plan *templatePlan, t templatefile.Template) error {
	path := t.Dockerfile
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "Dockerfile")
	}
	text, err := templatefile.ReadText(path, build.MaxDockerfileBytes, "a Dockerfile")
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

const (
	uploadsAtOnce     = 3
	reportUploadEvery = 2 * time.Second
)

// build uploads the layers that the store lacks, and has the template built. It writes to log one call at a time.
func (b *Builder) build(ctx context.Context, plan templatePlan, log io.Writer) (api.Template, error) {
	var logging sync.Mutex
	uploads, uploading := errgroup.WithContext(ctx)
	uploads.SetLimit(uploadsAtOnce)
	for _, layer := range plan.uploads {
		uploads.Go(func() error {
			err := b.upload(uploading, layer, func(state string) {
				logging.Lock()
				defer logging.Unlock()
				fmt.Fprintf(log, "%s: %s\n", layer.what, state)
			})
			if err != nil {
				return fmt.Errorf("%s: %w", layer.what, err)
			}
			return nil
		})
	}
	if err := uploads.Wait(); err != nil {
		return api.Template{}, err
	}
	return b.Client.BuildTemplate(ctx, plan.request, log)
}

func (b *Builder) upload(ctx context.Context, layer layerUpload, say func(state string)) error {
	turn, _ := b.uploading.LoadOrStore(layer.Digest, new(sync.Mutex))
	turn.(*sync.Mutex).Lock()
	defer turn.(*sync.Mutex).Unlock()

	var sent atomic.Int64
	var uploaded bool
	done := make(chan error)
	go func() {
		var err error
		_, uploaded, err = b.Client.EnsureLayer(ctx, layer.Digest, func(ctx context.Context) (io.ReadCloser, error) {
			sent.Store(0)
			r, err := layer.Open(ctx)
			return countingReader{r, &sent}, err
		})
		done <- err
	}()
	for {
		select {
		case <-time.After(reportUploadEvery):
			state := "sent " + console.Bytes(sent.Load())
			if layer.Size > 0 {
				state += " of " + console.Bytes(layer.Size)
			}
			say(state)
		case err := <-done:
			if uploaded {
				say("uploaded, " + console.Bytes(sent.Load()))
			} else if err == nil {
				say("in the store already")
			}
			return err
		}
	}
}

type countingReader struct {
	io.ReadCloser
	count *atomic.Int64
}

func (r countingReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	r.count.Add(int64(n))
	return n, err
}
