// Package build makes templates from Dockerfiles and from set-up commands.
//
// A Dockerfile is first parsed, then planned, which finds its bases and expands its variables, and only
// then run. Each step that changes files runs in a fresh sandbox, whose changes become a layer. A step
// is cached under the layers below it and all else that it can see.
//
// Build contexts and whatever comes out of a sandbox are untrusted. They stream from one tar into
// another and are never unpacked on the host: memory grows with the number of files, not their size.
package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
)

// The limits of a build. Those of package image hold for its layers and its context.
const (
	MaxDockerfileBytes = 1 << 20
	MaxStages          = 128
	// MaxSteps counts a Dockerfile's instructions, or set-up commands.
	MaxSteps = 2000
	// MaxBraced counts a Dockerfile's uses of ${...}.
	MaxBraced = 10_000
)

// Sandbox is a fresh sandbox whose root is a saved manifest. ReadArchive may be called while
// WriteArchive runs, and its stream may be closed early.
//
// An *api.Error that blames the guest, or whose code is invalid, not_found, conflict, forbidden or
// too_large, fails the build with an [Error].
type Sandbox interface {
	// Run runs p to its end, and writes both of its streams to output. If it knows why p
	// failed, it returns an [Error] along with the exit code.
	Run(ctx context.Context, p api.Program, output io.Writer) (exitCode int, err error)
	// WriteArchive unpacks a tar under path, as root. The tar's numeric owners hold.
	WriteArchive(ctx context.Context, path string, tar io.Reader) error
	// ReadArchive returns a tar whose first entry is path itself: "./" for a directory, else the file or
	// symlink under its base name. A missing path is api.CodeNotFound.
	ReadArchive(ctx context.Context, path string) (io.ReadCloser, error)
	// Diff ends stray processes, and returns all changes since the sandbox began as an OCI layer.
	Diff(ctx context.Context) (io.ReadCloser, error)
	Close(ctx context.Context) error
}

// Host is what a build needs from its surroundings. Its errors come back from the build wrapped.
type Host interface {
	// Base finds what a FROM names: a template, or else an image. An [Error] from it is given the line.
	Base(ctx context.Context, ref string, log io.Writer) (image.Manifest, error)
	// Open starts a sandbox. A build has one open at a time, and its manifest has nothing but layers.
	Open(ctx context.Context, manifestDigest string) (Sandbox, error)
	// Cached returns what Cache was last given for a key, which is 64 hex digits.
	Cached(ctx context.Context, key string) (manifestDigest string, ok bool, err error)
	Cache(ctx context.Context, key, manifestDigest string) error
}

// Dockerfile is what to build.
type Dockerfile struct {
	Text string
	// Context is a tar stored with [image.PutLayer], with .dockerignore already applied. Nil is empty.
	Context *image.Layer
	// Args are the values for ARG.
	Args map[string]string
	// Target names the stage to build. The default is the last.
	Target  string
	NoCache bool
}

// Error is a failure that is the user's to mend. Any other error is the platform's.
type Error struct {
	// Line is the Dockerfile's, or 0 if the failure has none.
	Line    int
	Message string
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.Message
	}
	return fmt.Sprintf("Dockerfile line %d: %s", e.Line, e.Message)
}

// Builder runs builds.
type Builder struct {
	Store *store.Store
	Host  Host
	// Log gets each step's heading and its command's output as they come. It may be nil.
	Log io.Writer
}

// Dockerfile builds d, and returns a manifest that is not yet saved. A template that it starts from
// passes on its Start and Ready, which do not run during the build.
func (b Builder) Dockerfile(ctx context.Context, d Dockerfile) (image.Manifest, error) {
	parsed, err := parse(d.Text)
	if err != nil {
		return image.Manifest{}, err
	}
	j := b.newJob(d.NoCache)
	j.context = d.Context
	stages, err := j.plan(ctx, parsed, d)
	if err != nil {
		return image.Manifest{}, err
	}
	return j.execute(ctx, stages)
}

// Setup runs each command on base as a RUN would, and returns base with their layers added. The shell
// is base's, or else the one that a lease's commands would get.
func (b Builder) Setup(ctx context.Context, base image.Manifest, commands []string, noCache bool) (image.Manifest, error) {
	if len(commands) > MaxSteps {
		return image.Manifest{}, refuse("there are %d set-up commands, and the limit is %d", len(commands), MaxSteps)
	}
	j := b.newJob(noCache)
	s := &stage{manifest: base, vars: base.Env}
	for i, command := range commands {
		if strings.TrimSpace(command) == "" {
			return image.Manifest{}, refuse("set-up command %d is empty", i+1)
		}
		run := runStep{Program: s.program(), text: command}
		if len(base.Shell) == 0 {
			run.Program.Command = command
		} else {
			run.Program.Argv = append(slices.Clone(base.Shell), command)
		}
		s.steps = append(s.steps, step{text: command, change: run})
	}
	return j.execute(ctx, []*stage{s})
}

func (b Builder) newJob(noCache bool) *job {
	if b.Log == nil {
		b.Log = io.Discard
	}
	return &job{store: b.Store, host: b.Host, log: &logWriter{w: b.Log}, noCache: noCache}
}

// refuse returns an Error that has yet to be given its line.
func refuse(format string, args ...any) error {
	return &Error{Message: fmt.Sprintf(format, args...)}
}

// atLine adds the Dockerfile's line to err, unless it is an Error that has one already.
func atLine(line int, err error) error {
	if e, ok := errors.AsType[*Error](err); ok {
		return &Error{Line: cmp.Or(e.Line, line), Message: e.Message}
	}
	if err == nil || line == 0 {
		return err
	}
	return fmt.Errorf("at line %d of the Dockerfile: %w", line, err)
}

// blame makes an Error of a failure in a sandbox, if what the build did there has caused it.
func blame(err error) error {
	if errors.Is(err, image.ErrInvalid) {
		return refuse("%v", err)
	}
	e, ok := errors.AsType[*api.Error](err)
	if !ok || e.Fault == api.FaultPlatform {
		return err
	}
	userCodes := []api.Code{api.CodeInvalid, api.CodeNotFound, api.CodeConflict, api.CodeForbidden, api.CodeTooLarge}
	if e.Fault == api.FaultGuest || slices.Contains(userCodes, e.Code) {
		return refuse("%s", printable(err.Error()))
	}
	return err
}
