package agent

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	// fastestGrowth, in bytes a millisecond, sets how soon the guard must look again.
	fastestGrowth = 4 << 20
	minPoll       = 5 * time.Millisecond
	maxPoll       = 250 * time.Millisecond
)

// memoryGuard kills the largest process when the sandbox has used up its memory, since going on to the
// host's limit would kill the whole sandbox. The runtime sets that limit higher, by enough for itself
// and for what a process takes before it dies.
type memoryGuard struct {
	table *table
	limit int64
	// rounds counts the calls of killLargest in a row that did not free enough.
	rounds int
}

// room is how much more may be used. gVisor leaves the cache of a writable layer on disk out of the
// count, and never reports more than the limit, so the line must be a little under that.
func (g *memoryGuard) room() int64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad address
	used := int64(info.Totalram-info.Freeram) * int64(info.Unit)
	return g.limit - g.limit/64 - used
}

// run polls only while something runs.
func (g *memoryGuard) run() {
	for range g.table.began {
		for checked := time.Now(); ; {
			room := g.room()
			if room >= 0 {
				g.rounds = 0
			} else if g.killLargest() {
				continue
			}
			time.Sleep(min(max(time.Duration(room/fastestGrowth)*time.Millisecond, minPoll), maxPoll))
			if time.Since(checked) >= maxPoll {
				if busy, err := g.table.busy(); !busy && err == nil {
					break
				}
				checked = time.Now()
			}
		}
	}
}

// killLargest kills the largest process, and twice as many each time that was not enough, since several may
// be growing at once. It reports whether it killed any.
func (g *memoryGuard) killLargest() bool {
	processes := g.table.proc.living()
	var total int64
	for _, p := range processes {
		total += p.resident
	}
	// If files in a tmpfs hold the memory, the command that would remove them must be let run.
	if len(processes) == 0 || g.rounds > 0 && total < g.limit/4 {
		return false
	}
	slices.SortStableFunc(processes, func(a, b process) int { return cmp.Compare(b.resident, a.resident) })
	largest := processes[0]
	killed := map[int]bool{}
	for _, p := range processes[:min(1<<min(g.rounds, 10), len(processes))] {
		if p.resident >= largest.resident/4 {
			g.table.killForMemory(p)
			killed[p.pid] = true
			total -= p.resident
		}
	}
	g.rounds++
	g.awaitFreed(largest, killed, total)
	return true
}

// awaitFreed waits for the memory of the killed processes to be freed, which takes long on a busy node, so that
// no other process is killed needlessly. It stops early if the others, which held spared bytes, keep growing.
func (g *memoryGuard) awaitFreed(largest process, killed map[int]bool, spared int64) {
	const forDeath, checks, perCheck = 1000, 50, 30
	for range forDeath {
		if s, ok := g.table.proc.status(largest.pid); !ok || s.dead {
			break
		}
		time.Sleep(time.Millisecond)
	}
	for range checks {
		for range perCheck {
			if g.room() >= 0 {
				return
			}
			time.Sleep(time.Millisecond)
		}
		var now int64
		for _, p := range g.table.proc.living() {
			if !killed[p.pid] {
				now += p.resident
			}
		}
		// A small victim has little to give back.
		if now > spared+g.limit/64 || largest.resident < g.limit/16 {
			return
		}
	}
}

func (t *table) killForMemory(p process) {
	owner, _ := t.owner(p.pid)
	t.mu.Lock()
	defer t.mu.Unlock()
	if c := t.running[owner]; c != nil {
		c.flag(func(e *guest.Exit) { e.OOMKilled = true })
	}
	t.addVictim(victim{pid: p.pid, name: p.name, owner: owner})
	_ = unix.Kill(p.pid, unix.SIGKILL)
}

// victim is a process that was killed for memory, by the memoryGuard or by the guest's kernel.
type victim struct {
	name string
	// owner is noTag if it is not known.
	owner tag
	// The guard's victims have a pid, and the kernel's a number among its kills, from 1.
	pid, number int
}

// addVictim needs t.mu. The guard may kill a process again if it is slow to die.
func (t *table) addVictim(v victim) {
	known := v.pid != 0 && slices.ContainsFunc(t.victims, func(other victim) bool { return other.pid == v.pid })
	if !known && len(t.victims) < guest.MaxVictims {
		t.victims = append(t.victims, v)
	}
}

// takeVictims names the victims for the result of c, whose own are told by OOMKilled. It needs t.mu.
func (t *table) takeVictims(c *command) (names []string) {
	for _, v := range t.victims {
		if v.owner != c.tag {
			names = append(names, cutText(v.name, guest.MaxVictimName))
		}
	}
	t.victims = nil
	return names
}

// collectKernelKills needs t.mu.
func (t *table) collectKernelKills() {
	for _, name := range t.cgroup.newKills() {
		t.kernelKills++
		t.addVictim(victim{name: name, owner: noTag, number: t.kernelKills})
	}
}

// A reading is the cgroup's state at a command's start.
type reading struct {
	kills  int
	others []process
}

// readCgroup needs t.mu.
func (t *table) readCgroup() reading {
	if t.cgroup == nil {
		return reading{}
	}
	t.collectKernelKills()
	now := reading{kills: t.kernelKills}
	if !t.cgroup.empty() {
		now.others = t.proc.living()
	}
	return now
}

// blameMemory marks a command that is about to finish, if the kernel killed one of its processes. The kernel does
// not say whose they were. One was c's if c ends as by SIGKILL, or if nothing else has run beside it.
// It needs t.mu.
func (t *table) blameMemory(c *command, code int) {
	if t.cgroup == nil {
		return
	}
	others := c.before.others
	c.before.others = nil // a finished command is kept for long
	t.collectKernelKills()
	if t.kernelKills == c.before.kills {
		return
	}
	alone := len(others) == 0 && c.tag == t.lastTag
	var blamed bool
	c.flag(func(e *guest.Exit) {
		blamed = alone || code == 128+int(unix.SIGKILL) && !e.Killed
		e.OOMKilled = blamed
	})
	if blamed {
		t.claimVictims(c, others)
	}
}

// claimVictims makes c the owner of the kernel's victims since its start, except those that are named like
// one of the others that has gone. It needs t.mu.
func (t *table) claimVictims(c *command, others []process) {
	gone := map[string]int{}
	for _, p := range others {
		now, present := t.proc.status(p.pid)
		ownShell := c.shell != nil && p.pid == c.shell.pid
		if (!present || now.dead) && !ownShell {
			gone[p.name]++
		}
	}
	for i, v := range t.victims {
		switch {
		case v.number <= c.before.kills || v.owner != noTag:
		case gone[v.name] > 0:
			gone[v.name]--
		default:
			t.victims[i].owner = c.tag
		}
	}
}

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
