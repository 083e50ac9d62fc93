package agent

import (
	"context"
	"maps"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

// owner returns the tag of the command that a process belongs to, and false if it has gone. One that
// has lowered its own limit is judged by its ancestors, and failing that by its session.
func (t *table) owner(pid int) (tag, bool) {
	own, alive := tagOf(pid)
	t.mu.Lock()
	defer t.mu.Unlock()
	issued := func(g tag) bool { return g < firstTag && g >= t.lastTag && g%tagStep == 0 }
	if !alive || issued(own) {
		return own, alive
	}
	const maxDepth = 64
	for depth := 0; pid > 1 && depth < maxDepth; depth++ {
		s, ok := t.proc.status(pid)
		if !ok {
			break
		}
		if g, _ := tagOf(s.parent); s.parent > 1 && issued(g) {
			return g, true
		}
		for _, c := range t.byID {
			if c.pid == s.session && c.pid != 0 && c.shell == nil {
				return c.tag, true
			}
		}
		pid = s.parent
	}
	return noTag, true
}

// sweep kills the processes that match, once. It returns how many of them were still alive, and
// whether any process left unseen, which may have forked first.
func (t *table) sweep(match func(pid int, owner tag) bool) (alive int, missed bool, err error) {
	pids, err := t.proc.pids()
	var victims []int
	for _, pid := range pids {
		owner, present := t.owner(pid)
		if !present {
			missed = true
		} else if match(pid, owner) {
			// Stopping all before killing any leaves a fork bomb no room to grow into,
			// and a shell no time to run the rest of its script.
			_ = unix.Prlimit(pid, unix.RLIMIT_NPROC, &unix.Rlimit{}, nil)
			_ = unix.Kill(pid, unix.SIGSTOP)
			victims = append(victims, pid)
		}
	}
	for _, pid := range victims {
		if s, ok := t.proc.status(pid); ok && !s.dead {
			alive++
		} else {
			missed = true
		}
	}
	// Oldest first: when a child dies, gVisor sends SIGHUP and SIGCONT to its stopped group.
	for _, pid := range slices.Backward(victims) {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	return alive, missed, err
}

// maxUnsureSweeps bounds the sweeps in a row that kill nothing, but in which a process left before it could be read.
// Other commands' short-lived processes, and zombies that nobody collects, look the same as one that keeps forking to escape.
const maxUnsureSweeps = 20

// killMatching sweeps until no matching process is left. It reports whether it is sure of that.
func (t *table) killMatching(ctx context.Context, match func(pid int, owner tag) bool) (sure bool, err error) {
	for unsure := 0; unsure < maxUnsureSweeps; {
		alive, missed, err := t.sweep(match)
		switch {
		case err != nil:
			return false, err
		case alive > 0:
			unsure = 0
		case missed:
			unsure++
		default:
			return true, nil
		}
		// The death of a process that is not a child sends no notice.
		if err := pause(ctx, time.Millisecond); err != nil {
			return false, err
		}
	}
	return false, nil
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func markKilled(e *guest.Exit) { e.Killed = true }

// kill ends every process of c, and returns when c has finished.
func (t *table) kill(ctx context.Context, c *command) error {
	c.flag(markKilled)
	if c.shell != nil {
		return t.killInShell(ctx, c)
	}
	t.signalGroup(c, unix.SIGSTOP) // reaches most of them in one step that no fork escapes
	defer t.signalGroup(c, unix.SIGKILL)
	if _, err := t.killMatching(ctx, func(_ int, owner tag) bool { return owner == c.tag }); err != nil {
		return err
	}
	t.signalGroup(c, unix.SIGKILL)
	return await(ctx, c.done)
}

// signalGroup does nothing once c has finished, since its number may then be another's.
func (t *table) signalGroup(c *command, sig syscall.Signal) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !c.finished() {
		_ = unix.Kill(-c.pid, sig) // the group may have just emptied
	}
}

// killAll ends every process that is not a Service's.
func (t *table) killAll(ctx context.Context) error {
	t.mu.Lock()
	services := maps.Clone(t.services)
	var ending []<-chan struct{}
	for _, c := range t.running {
		if !c.service {
			c.flag(markKilled)
			ending = append(ending, c.done)
			_ = unix.Kill(-c.pid, unix.SIGKILL)
		}
	}
	for _, s := range t.shells {
		t.closeShell(s)
	}
	clear(t.lostShells)
	if len(services) == 0 {
		_ = unix.Kill(-1, unix.SIGKILL) // fails if there is nobody
	}
	t.mu.Unlock()

	match := func(_ int, owner tag) bool { return !services[owner] }
	sure, err := t.killMatching(ctx, match)
	if !sure && err == nil && len(services) > 0 {
		// With everybody stopped for a moment, nobody can stay ahead of the sweep.
		_ = unix.Kill(-1, unix.SIGSTOP)
		_, err = t.killMatching(ctx, match)
		_ = unix.Kill(-1, unix.SIGCONT)
	}
	for _, done := range ending {
		if err == nil {
			err = await(ctx, done)
		}
	}
	return err
}

// busy reports whether any process lives but the agent and the shells of idle sessions.
func (t *table) busy() (bool, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.running) > 0 {
		return true, nil
	}
	idle := map[int]bool{}
	for _, s := range t.shells {
		idle[s.leader], idle[s.pid] = true, true
	}
	// A process that is found dead may have forked since the listing, so look again.
	for range maxUnsureSweeps {
		pids, err := t.proc.pids()
		if err != nil {
			return false, err
		}
		settled := true
		for _, pid := range pids {
			if idle[pid] {
				continue
			}
			if s, ok := t.proc.status(pid); ok && !s.dead {
				return true, nil
			}
			idle[pid], settled = true, false
		}
		if settled {
			return false, nil
		}
	}
	return true, nil
}
