package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

// table knows every command. Its lock comes before a command's.
type table struct {
	proc   *procDir
	cgroup *cgroup
	marked *markedThread
	null   int
	// began wakes the memory guard.
	began chan struct{}

	mu       sync.Mutex
	byID     map[string]*command
	running  map[tag]*command
	finished []*command // oldest first, and all in byID
	shells   map[string]*shell
	services map[tag]bool
	// children has what to do, with mu held, when a child that the agent started exits.
	children map[int]func(code, signal int)
	lastTag  tag
	// shellsMade numbers the sessions' directories.
	shellsMade int
	// lostShells names the sessions whose shells died between commands, until a result has said so.
	lostShells map[string]bool
	// victims were killed for memory, and are in no result yet. kernelKills counts all of the kernel's.
	victims     []victim
	kernelKills int
}

func newTable(proc *procDir, marked *markedThread, null int) *table {
	return &table{
		proc:     proc,
		marked:   marked,
		null:     null,
		began:    make(chan struct{}, 1),
		byID:     map[string]*command{},
		running:  map[tag]*command{},
		shells:   map[string]*shell{},
		services: map[tag]bool{},
		children: map[int]func(int, int){},
		lastTag:  firstTag,

		lostShells: map[string]bool{},
	}
}

// launch starts a command, or returns the one that has its ID. private is nil for the shared view.
func (t *table) launch(ctx context.Context, spec guest.Command, background bool, private *view) (*command, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// Once the host has given up, it may have been told that there is no such command.
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if c := t.byID[spec.ID]; c != nil {
		if c.background != background {
			return nil, refuse(guest.KindConflict, "the id %q belongs to another kind of command", spec.ID)
		}
		return c, nil
	}
	if len(t.running) >= guest.MaxRunning {
		return nil, refuse(guest.KindConflict, "%d commands are running already", len(t.running))
	}
	if s := t.shells[spec.Session]; s != nil && s.current != nil {
		return nil, refuse(guest.KindConflict, "session %q is still running the command %q", spec.Session, s.current.id)
	}

	t.forgetSpent()
	c := newCommand(spec, background)
	if c.transient {
		c.awaitReader(firstReaderWait)
	}
	t.lastTag -= tagStep
	c.tag, c.before = t.lastTag, t.readCgroup()
	t.byID[c.id], t.running[c.tag] = c, c
	var err error
	switch {
	case spec.Session != "":
		err = t.startInShell(c, spec)
	case private != nil:
		err = t.startInView(c, spec, private)
	default:
		err = t.startProgram(c, spec, nil)
	}
	if err != nil {
		c.stdio.close()
		c.fail(err, spec.MergeStderr || spec.TTY != nil)
		t.retire(c)
		return c, nil
	}
	if c.service {
		t.services[c.tag] = true
	}
	if background && spec.Timeout > 0 {
		c.timeLeft = spec.Timeout
		go t.killAtTimeout(c)
	}
	select {
	case t.began <- struct{}{}:
	default:
	}
	return c, nil
}

// startInView needs t.mu. The command can dump no core, which would show its memory to whoever sent it the signal.
func (t *table) startInView(c *command, spec guest.Command, private *view) error {
	var core unix.Rlimit
	if err := unix.Prlimit(0, unix.RLIMIT_CORE, &unix.Rlimit{}, &core); err != nil {
		return fmt.Errorf("forbidding core dumps: %w", err)
	}
	defer func() { _ = unix.Prlimit(0, unix.RLIMIT_CORE, &core, nil) }()
	return t.marked.do(func() error {
		return private.enter(func() error { return t.startProgram(c, spec, []uintptr{marker}) })
	})
}

// startProgram needs t.mu. The program keeps the ambient capabilities whoever its user is.
func (t *table) startProgram(c *command, spec guest.Command, ambient []uintptr) error {
	p, err := resolveProgram(spec)
	if p != nil && c.background {
		c.list(p.argv)
	}
	if err != nil {
		return err
	}
	p.ambient = ambient
	var ends childEnds
	defer ends.close()
	var files []uintptr
	if spec.TTY != nil {
		files, err = c.stdio.openTerminal(*spec.TTY, p.user, &ends)
	} else {
		files, err = c.stdio.openPipes(spec, p.user, t.null, &ends)
	}
	if err != nil {
		return err
	}
	c.pid, err = t.fork(p, c.tag, files, c.stdio.terminal, func(code, signal int) { t.finishSoon(c, code, signal) })
	if err == nil {
		c.attach(spec.Stdin, spec.OpenStdin || c.stdio.terminal)
	}
	return err
}

// fork needs t.mu, which keeps the reaper from seeing a child before it is in t.children.
func (t *table) fork(p *program, owner tag, files []uintptr, terminal bool, exited func(code, signal int)) (int, error) {
	if err := owner.apply(0); err != nil {
		return 0, err
	}
	pid, err := p.start(t.cgroup, files, terminal)
	// pam_limits copies the limits of PID 1, so sudo would otherwise move a process to the newest command.
	_ = noTag.apply(0)
	if err == nil {
		t.children[pid] = exited
	}
	return pid, err
}

// reap collects every child, orphans included.
func (t *table) reap() {
	sigchld := make(chan os.Signal, 1)
	signal.Notify(sigchld, syscall.SIGCHLD)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WALL|syscall.WNOHANG, nil)
		if pid > 0 {
			t.exited(pid, status)
		} else if !errors.Is(err, syscall.EINTR) {
			<-sigchld
		}
	}
}

func (t *table) exited(pid int, status syscall.WaitStatus) {
	t.mu.Lock()
	defer t.mu.Unlock()
	exited := t.children[pid]
	if exited == nil {
		return
	}
	delete(t.children, pid)
	if status.Signaled() {
		exited(128+int(status.Signal()), int(status.Signal()))
	} else {
		exited(status.ExitStatus(), 0)
	}
}

// finish needs t.mu.
func (t *table) finish(c *command, code, signal int) {
	t.blameMemory(c, code)
	if !c.background {
		c.victims = t.takeVictims(c)
	}
	if s := c.shell; s != nil {
		s.current = nil
		c.sessionEnded = c.sessionEnded || t.shells[s.name] != s
	}
	c.finish(code, signal)
	t.retire(c)
}

// retire moves a command among the finished, and forgets the oldest of those if there are too many.
// It needs t.mu.
func (t *table) retire(c *command) {
	delete(t.running, c.tag)
	if t.byID[c.id] != c {
		return
	}
	t.finished = append(t.finished, c)
	if len(t.finished) > guest.MaxFinished {
		delete(t.byID, t.finished[0].id)
		t.finished = slices.Delete(t.finished, 0, 1)
	}
}

func (t *table) find(id string) (*command, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c := t.byID[id]; c != nil {
		return c, nil
	}
	return nil, refuse(guest.KindNotFound, "no command has the id %q", id)
}

// forget returns how many bytes of output the commands held.
func (t *table) forget(ids []string) (freed int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range ids {
		if c := t.byID[id]; c != nil {
			delete(t.byID, id)
			freed += c.abandon()
		}
	}
	t.finished = slices.DeleteFunc(t.finished, func(c *command) bool { return t.byID[c.id] != c })
	return freed
}

// background returns what Processes lists.
func (t *table) background() []*command {
	t.mu.Lock()
	defer t.mu.Unlock()
	var list []*command
	for _, c := range t.byID {
		if c.background && !c.service {
			list = append(list, c)
		}
	}
	slices.SortFunc(list, func(a, b *command) int { return cmp.Compare(b.tag, a.tag) })
	return list
}
