package agent

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

// cgroup is where commands run when the kernel is Linux, which then keeps them to the sandbox's memory
// and processes in place of the memoryGuard. Under gVisor it is nil, which only forkExec allows for.
type cgroup struct {
	dir int
	// These files are held open: commands can reach none of them, and the agent could not either.
	events, processes, score int
	// log is the kernel's, and line a buffer for it. Without a log, counted is how many kills newKills has told of.
	log     int
	line    [8 << 10]byte
	counted int
}

// The agent's oom_score_adj, and that of commands.
const (
	neverKilled = "-1000"
	killable    = "0"
)

func openCgroup(dir, log int) (*cgroup, error) {
	if dir == 0 {
		return nil, nil
	}
	g := &cgroup{dir: dir, log: log}
	var errs [4]error
	g.events, errs[0] = unix.Openat(dir, "memory.events", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	g.processes, errs[1] = unix.Openat(dir, "pids.current", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	g.score, errs[2] = unix.Open("/proc/self/oom_score_adj", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	_, errs[3] = unix.Write(g.score, []byte(neverKilled))
	if err := errors.Join(errs[:]...); err != nil {
		return nil, fmt.Errorf("opening the commands' cgroup: %w", err)
	}
	return g, nil
}

// forkExec starts a process in the cgroup. Calls must not overlap.
func (g *cgroup) forkExec(path string, argv []string, attr *syscall.ProcAttr) (int, error) {
	if g != nil {
		attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, g.dir
		// The score is inherited, and matters when the whole machine runs out of memory.
		if _, err := unix.Write(g.score, []byte(killable)); err != nil {
			return 0, err
		}
		defer func() { _, _ = unix.Write(g.score, []byte(neverKilled)) }()
	}
	return syscall.ForkExec(path, argv, attr)
}

// empty reports whether no command has a process.
func (g *cgroup) empty() bool { return readNumber(g.processes, "") == 0 }

// newKills names the processes that the kernel has killed for memory since the last call.
func (g *cgroup) newKills() (names []string) {
	if g.log == 0 {
		for kills := readNumber(g.events, "\noom_kill "); g.counted < kills; g.counted++ {
			names = append(names, guest.UnknownVictim)
		}
		return names
	}
	for {
		n, err := unix.Read(g.log, g.line[:])
		if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EINTR) { // EPIPE: the log has overtaken the agent
			continue
		} else if err != nil || n == 0 {
			return names
		}
		// The line reads "...: Killed process 123 (name) total-vm:...".
		_, rest, killed := bytes.Cut(g.line[:n], []byte(": Killed process "))
		_, rest, _ = bytes.Cut(rest, []byte(" ("))
		name, _, _ := bytes.Cut(rest, []byte(") total-vm:"))
		if killed {
			names = append(names, string(name))
		}
	}
}

// readNumber returns the number that follows key in a file of the kernel's, or -1.
func readNumber(fd int, key string) int {
	var buf [256]byte
	n, _ := unix.Pread(fd, buf[:], 0)
	_, rest, _ := bytes.Cut(buf[:max(n, 0)], []byte(key))
	digits, _, _ := bytes.Cut(rest, []byte("\n"))
	if number, err := strconv.Atoi(string(digits)); err == nil {
		return number
	}
	return -1
}
