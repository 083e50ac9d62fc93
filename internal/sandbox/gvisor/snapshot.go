package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

const (
	manifestFile    = "paddock.json"
	manifestVersion = 1
)

// errGPUs keeps a checkpoint from the sentry, which it would crash if the guest had a GPU open.
var errGPUs = errors.New("a sandbox with a GPU has no snapshots")

// manifest is written beside gVisor's checkpoint, and last, so that it also says that the checkpoint is whole.
type manifest struct {
	Version int           `json:"version"`
	Build   string        `json:"build"`
	Shape   sandbox.Shape `json:"shape"`
	// Mounts have no sources.
	Mounts []sandbox.Mount `json:"mounts,omitempty"`
}

// Snapshot wakes a guest that sleeps.
func (b *gvisorSandbox) Snapshot(ctx context.Context, dir string) error {
	if err := state.FillDir(dir, func(dir string) error { return b.snapshot(ctx, dir) }); err != nil {
		return fmt.Errorf("snapshot sandbox %s: %w", b.ID, err)
	}
	return nil
}

func (b *gvisorSandbox) snapshot(ctx context.Context, dir string) error {
	if len(b.record.GPUs) > 0 {
		return errGPUs
	}
	b.Still.Lock()
	defer b.Still.Unlock()
	if err := errors.Join(ctx.Err(), b.wake()); err != nil {
		return err
	}
	// The sentry would go on with a checkpoint that we gave up, and the announcement would come too early.
	// So only Kill and Detach cut one short.
	defer b.announceInput()
	if err := b.runtime.engine.checkpoint(b.Attached, b, dir); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return state.WriteJSON(filepath.Join(dir, manifestFile), manifest{
		Version: manifestVersion, Build: b.record.Build, Shape: b.record.Shape, Mounts: state.WithoutSources(b.record.Mounts),
	})
}

// continueAdopted has an adopted guest run. Its last owner may have died during a checkpoint, which the sentry sees
// through. Until then the agent cannot answer, and must not be asked to.
func (b *gvisorSandbox) continueAdopted() error {
	if err := b.Wake(); err != nil {
		return err
	}
	b.Still.Lock()
	defer b.Still.Unlock()
	err := b.control(b.runtime.engine.awaitCheckpoint)
	if err != nil && !errors.Is(err, state.ErrDead) {
		// As an error, this would keep the sandbox from ever being killed.
		b.log.Warn("cannot tell whether a checkpoint is under way", "error", err)
		return nil
	}
	return err
}

// awaitCheckpoint has nothing to do, since paddock-sentry's calls take turns, and resume was one.
func (*ownSentry) awaitCheckpoint(context.Context, *gvisorSandbox) error { return nil }

// awaitCheckpoint sends the agent the signal 0, which does nothing but wait for a lock that a checkpoint holds.
func (*runsc) awaitCheckpoint(ctx context.Context, b *gvisorSandbox) error {
	return callSentryWith(ctx, runscSocket(b), "containerManager.Signal", fmt.Sprintf(`{"CID":%q,"PID":1,"Signo":0}`, b.ID))
}

// Restore implements sandbox.Runtime. The guest's table of mounts is part of a snapshot, so spec must have
// the same targets, each as writable as it was. Their sources may differ.
func (r *Runtime) Restore(ctx context.Context, spec sandbox.Spec, dir string) (sandbox.Sandbox, error) {
	b, err := r.restore(ctx, spec, dir)
	if err != nil {
		return nil, fmt.Errorf("restore sandbox %q: %w", spec.ID, err)
	}
	return b, nil
}

func (r *Runtime) restore(ctx context.Context, spec sandbox.Spec, dir string) (*gvisorSandbox, error) {
	spec, err := checkSpec(spec)
	if err != nil {
		return nil, err
	}
	if len(spec.GPUs) > 0 {
		return nil, errGPUs
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	var m manifest
	data, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err == nil {
		err = json.Unmarshal(data, &m)
	}
	switch mounts := state.WithoutSources(spec.Mounts); {
	case err != nil:
		return nil, fmt.Errorf("%s holds no whole snapshot: %w", dir, err)
	case m.Version != manifestVersion || m.Build != r.info.Build:
		return nil, fmt.Errorf("the snapshot is of build %q, and this is %q: gVisor, the agent or the CPU differs", m.Build, r.info.Build)
	case m.Shape != spec.Shape:
		return nil, fmt.Errorf("the snapshot has the shape %+v, and cannot be restored into %+v", m.Shape, spec.Shape)
	case !slices.Equal(m.Mounts, mounts):
		return nil, fmt.Errorf("the snapshot has the mounts %+v, and cannot be restored with %+v: only their sources may change", m.Mounts, mounts)
	}
	return r.start(ctx, spec, dir)
}
