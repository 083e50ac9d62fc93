package build

import (
	"context"
	"errors"
	"maps"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
)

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
