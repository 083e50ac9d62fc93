package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
)

const (
	// cacheVersion is a part of every key. Raise it when the same step would give other files.
	cacheVersion = 2
	closeLimit   = time.Minute
)

// step is one instruction, or one set-up command.
type step struct {
	line   int
	text   string
	change change // nil if it only has settings
}

// change is what a step does to the files. Its exported fields are its cache key, so they must hold
// all that the outcome depends on.
type change interface {
	apply(ctx context.Context, j *job, below []image.Layer) ([]image.Layer, error)
}

// job is one build.
type job struct {
	store   *store.Store
	host    Host
	log     *logWriter
	noCache bool
	context *image.Layer
	// indexed is the context, once a step has needed it.
	indexed *index
}

// execute runs the stages in turn, and returns the last.
func (j *job) execute(ctx context.Context, stages []*stage) (image.Manifest, error) {
	defer j.log.endLine()
	result := &stages[len(stages)-1].manifest
	if err := result.Validate(); err != nil {
		return image.Manifest{}, blame(err)
	}
	total, done := 0, 0
	for _, s := range stages {
		total += len(s.steps)
	}
	for _, s := range stages {
		if s.parent != nil {
			s.manifest.Layers = s.parent.manifest.Layers
		}
		for _, step := range s.steps {
			done++
			j.log.line("Step %d/%d: %s", done, total, summary(step.text))
			err := ctx.Err()
			if err == nil && step.change != nil {
				s.manifest.Layers, err = step.change.apply(ctx, j, s.manifest.Layers)
			}
			if err != nil {
				return image.Manifest{}, atLine(step.line, err)
			}
		}
	}
	return *result, nil
}

// cacheKey names the outcome of a change to some layers. Inputs are what else it reads.
func cacheKey(below []image.Layer, c change, inputs ...any) string {
	hash := sha256.New()
	fmt.Fprintf(hash, "%d %T %v\n", cacheVersion, c, below)
	_ = json.NewEncoder(hash).Encode(append(inputs, c)) // they are plain data
	return fmt.Sprintf("%x", hash.Sum(nil))
}

// lookUp returns a step's earlier outcome, if all its blobs are still there, and makes them young.
func (j *job) lookUp(ctx context.Context, key string) (layers []image.Layer, ok bool, err error) {
	if j.noCache {
		return nil, false, nil
	}
	digest, ok, err := j.host.Cached(ctx, key)
	if err != nil || !ok {
		return nil, false, err
	}
	m, err := image.Load(ctx, j.store, digest)
	if err == nil {
		_, err = m.Save(ctx, j.store)
	}
	if errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrCorrupt) || errors.Is(err, image.ErrInvalid) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, fmt.Errorf("read a cached step: %w", err)
	}
	j.log.note("cached")
	return m.Layers, true, nil
}

func (j *job) remember(ctx context.Context, key string, layers []image.Layer) error {
	digest, err := image.Manifest{Layers: layers}.Save(ctx, j.store)
	if err != nil {
		return blame(err)
	}
	return j.host.Cache(ctx, key, digest)
}

// layer returns below with what work changes in a sandbox on top, from the cache if it can.
func (j *job) layer(ctx context.Context, key string, below []image.Layer, work func(Sandbox) error) ([]image.Layer, error) {
	layers, ok, err := j.lookUp(ctx, key)
	if ok || err != nil {
		return layers, err
	}
	err = j.inSandbox(ctx, below, func(sandbox Sandbox) error {
		if err := work(sandbox); err != nil {
			return err
		}
		layers, err = j.addDiff(ctx, sandbox, below)
		return err
	})
	if err != nil {
		return nil, err
	}
	return layers, j.remember(ctx, key, layers)
}

func (j *job) inSandbox(ctx context.Context, layers []image.Layer, work func(Sandbox) error) error {
	digest, err := image.Manifest{Layers: layers}.Save(ctx, j.store)
	if err != nil {
		return blame(err)
	}
	sandbox, err := j.host.Open(ctx, digest)
	if err != nil {
		return fmt.Errorf("open a sandbox: %w", err)
	}
	defer func() {
		closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeLimit)
		defer cancel()
		if err := sandbox.Close(closing); err != nil {
			j.log.note("warning: cannot close the sandbox: %v", err)
		}
	}()
	if err = work(sandbox); err != nil && ctx.Err() != nil {
		return context.Cause(ctx) // the cancellation caused the failure
	}
	return blame(err)
}

func (j *job) addDiff(ctx context.Context, sandbox Sandbox, below []image.Layer) ([]image.Layer, error) {
	diff, err := sandbox.Diff(ctx)
	if err != nil {
		return nil, fmt.Errorf("read the step's changes: %w", err)
	}
	defer diff.Close()
	buffered := bufio.NewReaderSize(diff, 16<<10)
	head, err := buffered.Peek(buffered.Size())
	switch {
	case err != nil && err != io.EOF: //nolint:errorlint // a wrapped io.EOF is a cut stream, not its end
		return nil, fmt.Errorf("read the step's changes: %w", err)
	case err != nil && isEmpty(head):
		j.log.note("no files changed")
		return below, nil
	case len(below) >= image.MaxLayers:
		return nil, refuse("an image may have %d layers at most: join some steps into one", image.MaxLayers)
	}
	layer, err := image.PutLayer(ctx, j.store, buffered)
	if err != nil {
		return nil, fmt.Errorf("store the step's changes: %w", err)
	}
	j.log.note("layer %.19s, %d bytes", layer.Digest, layer.Size)
	return append(slices.Clip(below), layer), nil
}

// isEmpty says whether a whole tar has nothing but its root.
func isEmpty(layer []byte) bool {
	archive := tar.NewReader(bytes.NewReader(layer))
	for {
		if h, err := archive.Next(); err != nil || path.Clean("/"+h.Name) != "/" {
			return err == io.EOF
		}
	}
}

// scriptPath holds a heredoc that names its interpreter. Nothing under /dev is a part of a diff.
const scriptPath = "/dev/pipes/script"

// runStep is a RUN, or a set-up command.
type runStep struct {
	Program api.Program
	Script  string
	Caches  []cacheDir
	text    string
	proxies map[string]string
}

// cacheDir stands in for a cache mount, as a plain directory.
type cacheDir struct {
	Path  string
	Mode  int64
	Owner owner
}

func (r runStep) apply(ctx context.Context, j *job, below []image.Layer) ([]image.Layer, error) {
	return j.layer(ctx, cacheKey(below, r), below, func(sandbox Sandbox) error {
		if err := writeFiles(ctx, sandbox, func(d *destination) error { return r.prepare(ctx, j, d) }); err != nil {
			return err
		}
		program := r.Program
		program.Env = map[string]string{}
		maps.Copy(program.Env, r.proxies)
		maps.Copy(program.Env, r.Program.Env)
		code, err := sandbox.Run(ctx, program, j.log)
		if cause, ok := errors.AsType[*Error](err); ok {
			return refuse("the command `%s` failed with exit code %d: %s", summary(r.text), code, cause.Message)
		}
		if err == nil && code != 0 {
			return refuse("the command `%s` failed with exit code %d", summary(r.text), code)
		}
		return err
	})
}

// prepare makes what the command expects to find. An image may name a working directory that it lacks.
func (r runStep) prepare(ctx context.Context, j *job, d *destination) error {
	if _, err := d.makeDirs(ctx, r.Program.Cwd, owner{}, 0o755); err != nil {
		return err
	}
	for _, cache := range r.Caches {
		j.log.note("%s is no cache here: what the command leaves in it stays in the layer", cache.Path)
		if _, err := d.makeDirs(ctx, cache.Path, cache.Owner, cache.Mode); err != nil {
			return err
		}
	}
	if r.Script == "" {
		return nil
	}
	return d.writeText(scriptPath, r.Script, owner{}, 0o755)
}

// workdirStep makes a WORKDIR's directory, for the USER of the time.
type workdirStep struct{ Dir, User string }

func (w workdirStep) apply(ctx context.Context, j *job, below []image.Layer) ([]image.Layer, error) {
	return j.layer(ctx, cacheKey(below, w), below, func(sandbox Sandbox) error {
		who, err := lookUpOwner(ctx, sandbox, w.User)
		if err != nil {
			return err
		}
		return writeFiles(ctx, sandbox, func(d *destination) error {
			_, err := d.makeDirs(ctx, w.Dir, who, 0o755)
			return err
		})
	})
}

// metadataStep is an instruction, such as LABEL, for which a template has no place.
type metadataStep string

func (m metadataStep) apply(_ context.Context, j *job, below []image.Layer) ([]image.Layer, error) {
	j.log.note("%s has no effect on a template", string(m))
	return below, nil
}

// logWriter keeps the build's own lines apart from output that does not end its line.
// A log that cannot be written does not fail a build.
type logWriter struct {
	w       io.Writer
	midLine bool
}

func (l *logWriter) Write(p []byte) (int, error) {
	if len(p) > 0 {
		l.midLine = p[len(p)-1] != '\n'
		_, _ = l.w.Write(p)
	}
	return len(p), nil
}

func (l *logWriter) endLine() {
	if l.midLine {
		_, _ = l.Write([]byte("\n"))
	}
}

func (l *logWriter) line(format string, args ...any) {
	l.endLine()
	_, _ = io.WriteString(l, printable(fmt.Sprintf(format, args...))+"\n")
}

// note is a line about the step in progress.
func (l *logWriter) note(format string, args ...any) {
	l.line(" ---> "+format, args...)
}

// printable leaves nothing that a terminal would act on.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// summary shortens a command to one line.
func summary(command string) string {
	const maxRunes = 200
	runes := []rune(strings.Join(strings.Fields(printable(command)), " "))
	if len(runes) > maxRunes {
		return string(runes[:maxRunes]) + "..."
	}
	return string(runes)
}
