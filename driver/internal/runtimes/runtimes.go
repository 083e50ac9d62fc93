// Package runtimes keeps the runtimes that a node can use, and the builds of each: the configured one, and
// each earlier one for as long as a sandbox runs on it or a snapshot needs it.
//
// A snapshot restores only under the programs that took it, and an upgrade replaces those files.
// So the node runs copies of them, one directory for each build.
package runtimes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
)

// The runtimes, by their names in a job.
const (
	GVisor = "gvisor"
	QEMU   = qemu.Name
)

// sharedCgroup is the parent of every sandbox on the host, whatever its runtime, build or node. The kernel compares
// weights only among siblings, and a verifier must come before all other sandboxes.
const sharedCgroup = "paddock"

// The pause after QEMU could not be opened doubles from the first of these to the second.
const (
	firstRetry = 2 * time.Second
	lastRetry  = 10 * time.Minute
)

// ErrAbsent marks a runtime that the node is not configured for.
var ErrAbsent = errors.New("the plugin's config has no block for it")

var errOpening = errors.New("it is still being checked")

// Config names the programs of the current builds, and where the set keeps its files.
type Config struct {
	// These four are those of gvisor.Config.
	Sentry, Runsc, Agent, Platform string
	// QEMU is nil on a node that runs no microVMs.
	QEMU *QEMUConfig
	// ProgramDir holds the copies. StateDir gets a directory for each runtime's sandboxes.
	ProgramDir, StateDir string
	Logger               hclog.Logger
}

// CheckPlatform refuses a name that is none of gVisor's platforms. Empty stands for the default.
func CheckPlatform(name string) error { return gvisor.CheckPlatform(cmp.Or(name, gvisor.Platforms[0])) }

// CheckShape returns an error that names the limit of a task that a runtime cannot have.
func CheckShape(name string, shape sandbox.Shape) error {
	least := gvisor.MinMemoryMB
	if name == QEMU {
		least = qemu.MinMemoryMB
	}
	if shape.MemoryMB < least {
		return fmt.Errorf("resources: memory, or memory_max, must be at least %d, not %d", least, shape.MemoryMB)
	}
	if name == QEMU {
		return qemu.CheckShape(shape)
	}
	return nil
}

// Runtime is an open build.
type Runtime interface {
	sandbox.Runtime
	io.Closer
}

// Status says what has become of a configured runtime. With an Err, only Name is set.
type Status struct {
	sandbox.Info
	// Accelerator is a microVM runtime's. NoKVM says why that is emulation, if it is.
	Accelerator, NoKVM string
	Err                error
}

// Set is safe for concurrent use.
type Set struct {
	cfg Config
	// checked is closed once every runtime has had its first attempt.
	checked chan struct{}
	cancel  context.CancelFunc
	opener  sync.WaitGroup

	mu     sync.Mutex
	builds []*build
	// failures has a key for each configured runtime. Those that are nil have a current build.
	failures map[string]error
	changed  chan struct{}
}

type build struct {
	Runtime
	programs, state string
	current         bool
}

// Open installs the configured programs, and opens every build. It fails without gVisor. QEMU may have to
// boot a guest first, so Open waits for it only if there may be microVMs to adopt, and keeps trying if it fails.
func Open(cfg Config) (*Set, error) {
	ctx, cancel := context.WithCancel(context.Background())
	s := &Set{cfg: cfg, cancel: cancel, checked: make(chan struct{}), changed: make(chan struct{}), failures: map[string]error{}}
	vms := cfg.qemu()
	_, err := os.Stat(s.stateDir(vms))
	mayHaveVMs := err == nil
	if cfg.QEMU == nil {
		close(s.checked)
	} else {
		s.failures[QEMU] = errOpening
		s.opener.Go(func() { s.keepLoading(ctx, vms) })
	}
	if err := s.load(ctx, cfg.gvisor()); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.purgeUnopened(ctx, cfg.gvisor())
	if cfg.QEMU == nil {
		s.purgeUnopened(ctx, vms)
	} else if mayHaveVMs {
		<-s.checked
	}
	return s, nil
}

// keepLoading loads a runtime until that works.
func (s *Set) keepLoading(ctx context.Context, f family) {
	err := s.load(ctx, f)
	if ctx.Err() == nil {
		s.purgeUnopened(ctx, f)
	}
	close(s.checked)
	for pause, told := firstRetry, ""; err != nil && ctx.Err() == nil; pause = min(2*pause, lastRetry) {
		if err.Error() != told {
			told = err.Error()
			s.cfg.Logger.Error("a runtime cannot be used; will keep trying", "runtime", f.name, "error", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
			err = s.load(ctx, f)
		}
	}
}

// Checked is closed once each runtime has either opened or failed to.
func (s *Set) Checked() <-chan struct{} { return s.checked }

// Statuses describes the configured runtimes. changed is closed once that is out of date.
func (s *Set) Statuses() (all []Status, changed <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range []string{GVisor, QEMU} {
		b, err := s.currentLocked(name)
		if err == nil {
			all = append(all, statusOf(b.Runtime))
		} else if !errors.Is(err, ErrAbsent) {
			all = append(all, Status{Info: sandbox.Info{Name: name}, Err: err})
		}
	}
	return all, s.changed
}

func (s *Set) currentLocked(name string) (*build, error) {
	for _, b := range s.builds {
		if b.current && b.Info().Name == name {
			return b, nil
		}
	}
	cause, configured := s.failures[name]
	if !configured {
		cause = ErrAbsent
	}
	return nil, fmt.Errorf("runtime %q is not available on this node: %w", name, cause)
}

// Get returns a build of a runtime, or its current one for "".
func (s *Set) Get(name, id string) (sandbox.Runtime, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	current, err := s.currentLocked(name)
	if err == nil && (id == "" || id == current.Info().Build) {
		return current.Runtime, nil
	} else if id == "" {
		return nil, err
	}
	for _, b := range s.builds {
		if info := b.Info(); info.Build == id && info.Name == name {
			return b.Runtime, nil
		} else if info.Build == id {
			return nil, fmt.Errorf("build %s is of runtime %q, and cannot run as %q", id, info.Name, name)
		}
	}
	return nil, fmt.Errorf("this node does not have build %s of runtime %q", id, name)
}

// All returns every build of every runtime.
func (s *Set) All() (all []sandbox.Runtime) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.builds {
		all = append(all, b.Runtime)
	}
	return all
}

// Adopt takes over a sandbox from whichever build has it. A build's id cannot say which, since it
// changes under a running microVM when the host's QEMU is upgraded.
func (s *Set) Adopt(ctx context.Context, name, id string) (sandbox.Sandbox, error) {
	for _, rt := range s.All() {
		if rt.Info().Name != name {
			continue
		}
		if sb, err := rt.Adopt(ctx, id); !errors.Is(err, sandbox.ErrNotFound) {
			return sb, err
		}
	}
	if _, err := s.Get(name, ""); err != nil {
		return nil, err
	}
	return nil, sandbox.ErrNotFound
}

// Builds lists the ids of the builds, in order.
func (s *Set) Builds() (ids []string) {
	for _, rt := range s.All() {
		ids = append(ids, rt.Info().Build)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// HasEarlier reports whether Retire might find a build to remove.
func (s *Set) HasEarlier() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.builds, s.supersededLocked)
}

// supersededLocked is false while the runtime has no current build, which may yet turn out to be this one.
func (s *Set) supersededLocked(b *build) bool { return !b.current && s.failures[b.Info().Name] == nil }

// Retire removes the earlier builds that have no sandbox and are not needed.
// It does its I/O without the mutex, which every start of a sandbox needs. Calls must not overlap.
func (s *Set) Retire(needed map[string]bool) error {
	s.mu.Lock()
	unneeded := slices.DeleteFunc(slices.Clone(s.builds), func(b *build) bool { return !s.supersededLocked(b) || needed[b.Info().Build] })
	s.mu.Unlock()
	var errs []error
	for _, b := range unneeded {
		if sandboxes, err := b.List(); err != nil || len(sandboxes) > 0 {
			errs = append(errs, err)
			continue
		}
		s.mu.Lock()
		s.builds = slices.DeleteFunc(s.builds, func(other *build) bool { return other == b })
		s.mu.Unlock()
		errs = append(errs, b.Close(), os.RemoveAll(b.state), os.RemoveAll(b.programs))
	}
	return errors.Join(errs...)
}

// Close leaves every sandbox running.
func (s *Set) Close() error {
	s.cancel()
	s.opener.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	var errs []error
	for _, b := range s.builds {
		errs = append(errs, b.Close())
	}
	return errors.Join(errs...)
}

// Purge kills the sandboxes of every build under a StateDir that no Set is using.
func Purge(ctx context.Context, stateDir string) error {
	s := &Set{cfg: Config{StateDir: stateDir}}
	return errors.Join(s.purge(ctx, s.cfg.gvisor()), s.purge(ctx, s.cfg.qemu()))
}

func (s *Set) stateDir(f family) string { return filepath.Join(s.cfg.StateDir, f.name) }

// load opens those builds of a runtime that are not open yet. The error is the current build's. Earlier
// ones are opened all the same, since their sandboxes need nothing of it.
func (s *Set) load(ctx context.Context, f family) error {
	current, fresh, failure := install(s.cfg.ProgramDir, f)
	entries, err := os.ReadDir(s.cfg.ProgramDir)
	if failure == nil {
		failure = err
	}
	var opened []*build
	for _, entry := range entries {
		dir := entry.Name()
		b := &build{programs: filepath.Join(s.cfg.ProgramDir, dir), state: filepath.Join(s.stateDir(f), dir)}
		if !f.owns(dir) || s.isOpen(b.state) {
			continue
		}
		switch b.Runtime, err = f.open(ctx, b.programs, b.state); {
		case err == nil:
			opened = append(opened, b)
		case dir != current:
			s.cfg.Logger.Error("an earlier build of a runtime cannot be used", "dir", b.programs, "error", err)
		case fresh: // nothing can need it yet
			failure = errors.Join(err, os.RemoveAll(b.programs))
		default:
			failure = err
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.builds, s.failures[f.name] = append(s.builds, opened...), failure
	for _, b := range s.builds {
		b.current = b.current || failure == nil && filepath.Base(b.programs) == current
	}
	close(s.changed)
	s.changed = make(chan struct{})
	return failure
}

func (s *Set) isOpen(state string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.builds, func(b *build) bool { return b.state == state })
}

// purgeUnopened kills the sandboxes that no build can adopt. Their leases are about to fail.
func (s *Set) purgeUnopened(ctx context.Context, f family) {
	if err := s.purge(ctx, f); err != nil {
		s.cfg.Logger.Error("sandboxes of a runtime that cannot be used were not removed", "runtime", f.name, "error", err)
	}
}

// purge kills the sandboxes of each build of a runtime that is not open.
func (s *Set) purge(ctx context.Context, f family) error {
	entries, err := os.ReadDir(s.stateDir(f))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if state := filepath.Join(s.stateDir(f), entry.Name()); !s.isOpen(state) {
			err = errors.Join(err, f.purge(ctx, state))
		}
	}
	return err
}
