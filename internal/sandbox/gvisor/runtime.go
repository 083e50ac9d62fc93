// Package gvisor runs sandboxes on gVisor.
//
// A sandbox is a sentry in a cgroup of its own. The sentry is the guest's kernel, and has a stub process under
// it for each guest process. By default it is paddock-sentry (ownsentry.go). An operator may name a release
// of runsc instead (runsc.go), which adds a second process, the gofer, to open host files.
// All else is kept in the state directory, so that a later process can adopt it:
//
//	agents/DIGEST/  a layer that holds the agent
//	busy            whether the node has a core to spare, for paddock-sentry
//	roots/KEY/      a mounted root, shared by the sandboxes that have the same layers
//	sandboxes/ID/   the record, the control socket, the channel's FIFOs and the evidence of faults
//	sidecars/       links to the programs that runsc starts
package gvisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

// Config says where a Runtime finds its programs and keeps its state.
type Config struct {
	// Cgroup names the parent of the sandboxes' cgroups, for Runtimes that share one. By default each Dir has its own.
	Cgroup string
	// Sentry is the path of paddock-sentry. Runsc, if it is set, is that of a runsc to use in its place.
	Sentry, Runsc string
	// Agent is the path of a static paddock-guest.
	Agent string
	// Platform is one of Platforms. The default is the first.
	Platform string
	// Layout is that of the release whose programs these are. The default is the current one.
	Layout Layout
	// Dir is used by one Runtime at a time. Writable layers take their space from its file system.
	Dir    string
	Logger hclog.Logger
}

// Runtime implements sandbox.Runtime.
type Runtime struct {
	config Config
	engine engine
	info   sandbox.Info
	roots  *roots
	roster *state.Roster[*gvisorSandbox]

	// publisher runs publishLoad.
	publisher     sync.WaitGroup
	stopPublisher func()
}

var _ sandbox.Runtime = (*Runtime)(nil)

// New returns a Runtime. It starts no sandbox, and adopts none.
func New(config Config) (*Runtime, error) {
	if config.Sentry == "" && config.Runsc == "" || config.Agent == "" {
		return nil, errors.New("gvisor: the paths of the agent, and of paddock-sentry or runsc, must be set")
	}
	config.Platform, config.Layout = cmp.Or(config.Platform, Platforms[0]), cmp.Or(config.Layout, currentLayout)
	if err := CheckPlatform(config.Platform); err != nil {
		return nil, err
	}
	r, err := open(config)
	if err != nil {
		return nil, err
	}
	if err := r.identify(); err != nil {
		return nil, err
	}
	if config.Runsc == "" {
		file, err := openLoadFile(filepath.Join(r.config.Dir, loadFile))
		if err != nil {
			return nil, err
		}
		ctx, cancel := context.WithCancel(context.Background())
		r.stopPublisher = cancel
		r.publisher.Go(func() { publishLoad(ctx, file) })
	}
	return r, nil
}

// open makes a Runtime that can adopt and kill, which needs neither program.
func open(config Config) (*Runtime, error) {
	if config.Dir == "" {
		return nil, errors.New("gvisor: the state directory must be set")
	}
	if config.Logger == nil {
		config.Logger = hclog.NewNullLogger()
	}
	for _, sub := range []string{"agents", "roots"} {
		if err := os.MkdirAll(filepath.Join(config.Dir, sub), 0o700); err != nil {
			return nil, fmt.Errorf("make gVisor's state directory: %w", err)
		}
	}
	// runsc refuses to mount from a path that has a symbolic link in it.
	var err error
	if config.Dir, err = state.RealPath(config.Dir); err != nil {
		return nil, err
	}
	r := &Runtime{config: config, stopPublisher: func() {}}
	if r.roster, err = state.OpenRoster[*gvisorSandbox](config.Dir, config.Cgroup); err != nil {
		return nil, fmt.Errorf("make gVisor's state directory: %w", err)
	}
	ids, err := r.List()
	if err != nil {
		return nil, err
	}
	users := map[string]string{}
	for _, id := range ids {
		if rec, err := state.LoadRecord[record](r.roster.Dir(id), recordVersion); err == nil {
			users[id] = rec.Root
		}
	}
	if r.roots, err = openRoots(filepath.Join(config.Dir, "roots"), users); err != nil {
		return nil, err
	}
	return r, nil
}

// Info implements sandbox.Runtime.
func (r *Runtime) Info() sandbox.Info { return r.info }

// List implements sandbox.Runtime.
func (r *Runtime) List() ([]string, error) { return r.roster.List() }

// Adopt implements sandbox.Runtime. A sandbox that this Runtime already holds is returned as it is.
func (r *Runtime) Adopt(ctx context.Context, id string) (sandbox.Sandbox, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	b, err := r.roster.Attach(id, r.find)
	if err != nil {
		return nil, fmt.Errorf("adopt sandbox %q: %w", id, err)
	}
	if err = b.continueAdopted(); errors.Is(err, state.ErrDead) {
		select {
		case <-b.Done():
			err = nil
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err != nil {
		b.Detach()
		return nil, err
	}
	return b, nil
}

// find takes hold of what is left of a sandbox that another Runtime made.
func (r *Runtime) find(id string) (*gvisorSandbox, error) {
	b := r.newSandbox(id)
	if err := b.recover(); err != nil {
		b.Release()
		return nil, err
	}
	return b, nil
}

// Close detaches from every sandbox. Mounts and cgroups go with the last sandbox that uses them.
func (r *Runtime) Close() error {
	r.stopPublisher()
	r.publisher.Wait()
	r.roster.DetachAll()
	return nil
}

// Purge kills every sandbox under config.Dir, and so removes all their mounts and cgroups.
// No Runtime may be using the directory. Only config.Dir is needed.
func Purge(ctx context.Context, config Config) error {
	if _, err := os.Stat(config.Dir); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	r, err := open(config)
	if err != nil {
		return err
	}
	return errors.Join(r.roster.KillAll(ctx, r.find), r.Close())
}
