package agent

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

// shellRoot is in memory, so that sessions work on a full disk and are no part of a layer.
const shellRoot = "/dev/.paddock"

// maxLostShells bounds what the agent remembers of sessions that may never be used again.
const maxLostShells = 1024

// shellLoop is what a session's shell runs. For each path on descriptor 3 it sources that file, and then writes
// the status on descriptor 4. It knows the file only as /dev/stdin, which keeps the path out of the shell's
// messages, its variables and its arguments.
//
// The inner loop catches a stray break. "command" keeps a syntax error from ending a POSIX shell, and
// keeps the user's functions out. SIGURG abandons the script: in bash the DEBUG trap carries the
// return through every function that it is in. That signal can also come late, any number of times.
// It may then interrupt the read, or find the script just ended, where a return would end a POSIX shell.
// So the trap looks at stderr, which is /dev/zero between scripts.
const shellLoop = `exec <&3 >&4 2>/dev/zero 3<&- 4>&-
trap '_paddock_stirred=1; [ -z "${_paddock-}" ] || [ /proc/self/fd/2 -ef /dev/zero ] || {
	[ -z "${BASH-}" ] || { _paddock_unwind=1; trap "[ -z \"\${FUNCNAME-}\${BASH_SOURCE-}\" ] || return 137" DEBUG; }
	return 137
}' URG
echo "$$"
while _paddock_stirred=; do
	IFS= command read -r _paddock || { [ -z "$_paddock_stirred" ] || continue; break; }
	for _paddock in 1; do command . /dev/stdin; done <"$_paddock"
	_paddock_status=$? _paddock=
	[ -z "${_paddock_unwind-}" ] || { trap - DEBUG; _paddock_unwind=; }
	command echo "$_paddock_status"
done`

// wrap returns the file that shellLoop sources for a script. Every command gets new FIFOs, so the children of one
// cannot write into the output of the next. What `set -x` or `set -v` shows of this line goes to /dev/zero.
func (s *shell) wrap(script string) []byte {
	return fmt.Appendf(nil, "command eval '%s' <%s/0 >%[2]s/1 2>%[2]s/2\n", strings.ReplaceAll(script, "'", `'\''`), s.dir)
}

// shell is a session. The table's lock guards it.
type shell struct {
	name, dir string
	user      account
	// leader is the process that the agent started, and pid the shell, which that may have forked.
	leader, pid int
	control     *os.File
	current     *command
	// ends keeps the current command's FIFOs from reading as ended before the shell has opened them.
	ends childEnds
}

// startInShell needs t.mu.
func (t *table) startInShell(c *command, spec guest.Command) error {
	s := t.shells[spec.Session]
	if s == nil {
		var err error
		if s, err = t.openShell(spec, c.tag); err != nil {
			return err
		}
	} else {
		_ = c.tag.apply(s.pid) // if the shell has just died, the command ends with it
	}
	if err := s.prepare(c, spec); err != nil {
		s.clean()
		return fmt.Errorf("preparing session %q: %s", s.name, withoutPath(err))
	}
	c.shell, c.pid, s.current = s, s.leader, c
	c.sessionEnded = t.lostShells[s.name]
	delete(t.lostShells, s.name)
	c.attach(nil, false)
	_, _ = s.control.WriteString(s.dir + "/script\n") // likewise
	return nil
}

// withoutPath words an error about a session's files for the command's stderr.
func withoutPath(err error) string {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno.Error()
	}
	return err.Error()
}

// openShell needs t.mu.
func (t *table) openShell(spec guest.Command, owner tag) (*shell, error) {
	t.shellsMade++
	s := &shell{name: spec.Session, dir: shellRoot + "/" + strconv.Itoa(t.shellsMade)}
	spec.Script = shellLoop
	p, err := resolveProgram(spec)
	if err != nil {
		return nil, err
	}
	var ends childEnds
	defer ends.close()
	control, controlEnd, err := ends.pipe(true, p.user)
	if err != nil {
		return nil, err
	}
	statuses, statusEnd, err := ends.pipe(false, p.user)
	if err == nil {
		null := uintptr(t.null)
		s.leader, err = t.fork(p, owner, []uintptr{null, null, null, controlEnd, statusEnd}, false, func(code, signal int) {
			s.leader = 0
			if t.shells[s.name] == s && s.current == nil && len(t.lostShells) < maxLostShells {
				t.lostShells[s.name] = true
			}
			t.closeShell(s)
			t.finishInShell(s, code, signal)
			_ = statuses.Close()
			_ = os.RemoveAll(s.dir)
		})
	}
	if err != nil {
		_, _ = control.Close(), statuses.Close()
		return nil, err
	}
	s.user, s.pid, s.control = p.user, s.leader, control
	t.shells[s.name] = s
	go t.readStatuses(s, statuses)
	return s, nil
}

// prepare makes the files of the next command.
func (s *shell) prepare(c *command, spec guest.Command) error {
	if err := os.MkdirAll(s.dir, 0o711); err != nil {
		return err
	}
	for name, content := range map[string][]byte{"/script": s.wrap(spec.Script), "/0": spec.Stdin} {
		f, err := os.OpenFile(s.dir+name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = f.Write(content)
		if err := errors.Join(err, f.Chown(s.user.uid, s.user.gid), f.Close()); err != nil {
			return err
		}
	}
	for i, path := range []string{s.dir + "/1", s.dir + "/2"} {
		if i == 1 && spec.MergeStderr {
			return os.Symlink("1", path)
		}
		if err := errors.Join(unix.Mkfifo(path, 0o600), os.Lchown(path, s.user.uid, s.user.gid)); err != nil {
			return err
		}
		reader, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		c.stdio.outputs[i] = os.NewFile(uintptr(reader), "fifo")
		writer, err := unix.Open(path, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		s.ends = append(s.ends, writer)
	}
	return nil
}

// clean undoes prepare.
func (s *shell) clean() {
	s.ends.close()
	s.ends = nil
	for _, name := range []string{"/script", "/0", "/1", "/2"} {
		_ = unix.Unlink(s.dir + name)
	}
}

// readStatuses runs until the shell has exited. The first number is the shell's pid.
func (t *table) readStatuses(s *shell, statuses *os.File) {
	lines := bufio.NewScanner(statuses)
	for first := true; lines.Scan(); {
		n, err := strconv.Atoi(lines.Text())
		if err != nil {
			continue // the user's traps write here too
		}
		t.mu.Lock()
		if !first {
			t.finishInShell(s, n&0xff, 0)
		} else if n > 1 {
			s.pid = n
		}
		t.mu.Unlock()
		first = false
	}
}

// finishInShell needs t.mu.
func (t *table) finishInShell(s *shell, code, signal int) {
	c := s.current
	if c == nil || c.exited {
		return
	}
	c.flag(func(e *guest.Exit) {
		if e.Killed {
			code, signal = 128+int(unix.SIGKILL), int(unix.SIGKILL)
		}
	})
	s.clean()
	t.finishSoon(c, code, signal)
}

// closeShell frees the session's name and kills its shell. It needs t.mu.
func (t *table) closeShell(s *shell) {
	if t.shells[s.name] != s {
		return
	}
	delete(t.shells, s.name)
	_ = s.control.Close()
	if s.leader != 0 {
		_ = unix.Kill(s.pid, unix.SIGKILL)
		_ = unix.Kill(s.leader, unix.SIGKILL)
	}
}

// shellChances is how often a shell may ignore the signal to abandon its script before it is killed.
const shellChances = 100

// killInShell ends the processes of c, and spares its session's shell if that gives up the script.
func (t *table) killInShell(ctx context.Context, c *command) error {
	s := c.shell
	match := func(pid int, owner tag) bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		return owner == c.tag && pid != s.pid && pid != s.leader
	}
	left := newPollBudget(shellChances)
	var last status
	for !c.finished() {
		t.mu.Lock()
		pid := s.pid
		if !c.exited && left.spent() {
			t.closeShell(s)
		} else if !c.exited {
			// This comes first, so that the shell does not go on when its child dies.
			_ = unix.Kill(pid, unix.SIGURG)
		}
		t.mu.Unlock()
		dying, _, err := t.sweep(match)
		if err != nil {
			return err
		}
		// A shell that waits for a CPU, or for its child to die, has had no chance.
		now, _ := t.proc.status(pid)
		left.charge(now.ticks != last.ticks || !now.working && dying == 0)
		last = now
		select {
		case <-c.done:
		case <-time.After(10 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	_, err := t.killMatching(ctx, match)
	return err
}

// endSession returns when the session's shell and its current command have gone.
func (t *table) endSession(ctx context.Context, name string) error {
	t.mu.Lock()
	delete(t.lostShells, name)
	s := t.shells[name]
	if s == nil {
		t.mu.Unlock()
		return nil
	}
	c, pid, leader := s.current, s.pid, s.leader
	if c != nil {
		c.flag(markKilled)
	}
	t.closeShell(s)
	t.mu.Unlock()
	_, err := t.killMatching(ctx, func(p int, owner tag) bool { return p == pid || p == leader || c != nil && owner == c.tag })
	if err == nil && c != nil {
		err = await(ctx, c.done)
	}
	return err
}
