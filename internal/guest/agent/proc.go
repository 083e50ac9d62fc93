package agent

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// A tag says which command a process belongs to. It is the process's hard RLIMIT_RSS, which no kernel
// enforces, which is inherited through setsid, fork and exec, and which a command cannot raise.
// Tags descend, so no command can pass for a Service that was started before it.
type tag uint64

const (
	noTag    tag = unix.RLIM_INFINITY
	firstTag tag = 1 << 60
	// tagStep lets a tag survive `ulimit -m $(ulimit -m)`, which counts in KiB.
	tagStep tag = 1 << 10
)

// apply tags a process, or the agent itself if pid is 0.
func (g tag) apply(pid int) error {
	if err := unix.Prlimit(pid, unix.RLIMIT_RSS, &unix.Rlimit{Cur: uint64(g), Max: uint64(g)}, nil); err != nil {
		return fmt.Errorf("tagging the command: %w", err)
	}
	return nil
}

// tagOf returns noTag for a process that hides its limit, and false for one that has gone.
func tagOf(pid int) (tag, bool) {
	var limit unix.Rlimit
	if err := unix.Prlimit(pid, unix.RLIMIT_RSS, nil, &limit); err != nil {
		return noTag, !errors.Is(err, unix.ESRCH)
	}
	return tag(limit.Max), true
}

// procDir is /proc, held open because the guest can rename the way to it.
type procDir struct {
	fd int

	mu  sync.Mutex // guards the directory's offset, and buf
	buf [8 << 10]byte
}

func openProc() (*procDir, error) {
	fd, err := unix.Open("/proc", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("opening /proc: %w", err)
	}
	return &procDir{fd: fd}, nil
}

// pids lists every process but the agent, newest first: those are the likeliest to fork and leave.
func (p *procDir) pids() ([]int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, err := unix.Seek(p.fd, 0, io.SeekStart); err != nil {
		return nil, fmt.Errorf("rewinding /proc: %w", err)
	}
	var names []string
	for {
		n, err := unix.Getdents(p.fd, p.buf[:])
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("listing /proc: %w", err)
		}
		if n == 0 {
			break
		}
		_, _, names = unix.ParseDirent(p.buf[:n], -1, names)
	}
	var pids []int
	for _, name := range slices.Backward(names) {
		if pid, err := strconv.Atoi(name); err == nil && pid > 1 {
			pids = append(pids, pid)
		}
	}
	return pids, nil
}

// status is a part of /proc/PID/stat.
type status struct {
	// name is the program's, cut to 15 bytes.
	name string
	// dead is a zombie with no thread left.
	dead bool
	// working says that its first thread runs, or waits only for a CPU or a disk.
	working                  bool
	parent, session, threads int
	resident                 int64
	// ticks is the CPU time of the process, and of the children that it has collected.
	ticks int
}

// status returns false if the process has gone.
func (p *procDir) status(pid int) (status, bool) { return p.statusAt(strconv.Itoa(pid)) }

// process is one that was alive when /proc was read.
type process struct {
	pid int
	status
}

// living lists every live process but the agent, or none if /proc cannot be read.
func (p *procDir) living() (processes []process) {
	pids, _ := p.pids()
	for _, pid := range pids {
		if s, ok := p.status(pid); ok && !s.dead {
			processes = append(processes, process{pid, s})
		}
	}
	return processes
}

// working reports whether any thread of a process is working.
func (p *procDir) working(pid int, s status) bool {
	if s.working || s.threads <= 1 {
		return s.working
	}
	dir := strconv.Itoa(pid) + "/task/"
	fd, err := unix.Openat(p.fd, dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	tasks := os.NewFile(uintptr(fd), dir)
	defer func() { _ = tasks.Close() }()
	threads, _ := tasks.Readdirnames(0) // the process may be leaving
	return slices.ContainsFunc(threads, func(id string) bool {
		thread, _ := p.statusAt(dir + id)
		return thread.working
	})
}

// statusAt reads the status of the process or the thread that has the directory dir.
func (p *procDir) statusAt(dir string) (status, bool) {
	fd, err := unix.Openat(p.fd, dir+"/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return status{}, false
	}
	defer unix.Close(fd)
	var buf [1024]byte
	n, err := unix.Read(fd, buf[:])
	if err != nil {
		return status{}, false
	}
	// The program's name, in brackets, may hold anything.
	nameEnd := bytes.LastIndexByte(buf[:n], ')')
	_, name, _ := bytes.Cut(buf[:max(nameEnd, 0)], []byte("("))
	fields := bytes.Fields(buf[nameEnd+1 : n])
	const state, parent, session, times, threads, resident = 0, 1, 3, 11, 17, 21
	if len(fields) <= resident {
		return status{}, false
	}
	number := func(field int) int {
		n, _ := strconv.Atoi(string(fields[field]))
		return n
	}
	return status{
		name:     string(name),
		dead:     bytes.ContainsAny(fields[state], "ZX") && number(threads) <= 1,
		working:  bytes.ContainsAny(fields[state], "RD"),
		parent:   number(parent),
		threads:  number(threads),
		ticks:    number(times) + number(times+1) + number(times+2) + number(times+3),
		session:  number(session),
		resident: int64(number(resident)) * int64(os.Getpagesize()),
	}, true
}

// pollBudget bounds the wait for a process by the chances that it has had to run, not by the clock, which runs on while
// a busy node keeps the process from the CPU. The waiter polls the process, and charges each poll. One before which
// the process had no chance costs a fraction, so that the wait for a process that is stuck still ends.
type pollBudget int

// pollsPerChance is how many polls without a chance cost as much as one with.
const pollsPerChance = 5

func newPollBudget(chances int) pollBudget { return pollBudget(chances * pollsPerChance) }

func (b *pollBudget) charge(hadChance bool) {
	if hadChance {
		*b -= pollsPerChance
	} else {
		*b--
	}
}

func (b *pollBudget) spent() bool { return *b <= 0 }
