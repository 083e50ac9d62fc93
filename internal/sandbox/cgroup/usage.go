package cgroup

import (
	"errors"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// CPU is the time that a group has used.
type CPU struct{ User, System time.Duration }

// Usage reads the group's counters from four small files.
func (g *Group) Usage() (sandbox.Usage, error) {
	cpu, err := g.readCPU()
	if err != nil {
		return sandbox.Usage{}, err
	}
	memory, err := g.Memory()
	if err != nil {
		return sandbox.Usage{}, err
	}
	kills, err := g.OOMKills()
	return sandbox.Usage{
		CPUUser: cpu.User, CPUSystem: cpu.System,
		MemoryBytes: memory, OOMKills: kills.Own, NodeOOMKills: kills.Node,
	}, err
}

// Memory returns the bytes charged to the group, page cache included.
func (g *Group) Memory() (int64, error) {
	if g.Unified != "" {
		return g.number("memory.current")
	}
	return g.number("memory.usage_in_bytes")
}

func (g *Group) readCPU() (CPU, error) {
	if g.Unified != "" {
		return g.cpuUnified()
	}
	return g.cpuV1()
}

func (g *Group) cpuUnified() (CPU, error) {
	stat, err := g.table("cpu.stat")
	if err != nil {
		return CPU{}, err
	}
	return CPU{
		User:   time.Duration(stat["user_usec"]) * time.Microsecond,
		System: time.Duration(stat["system_usec"]) * time.Microsecond,
	}, nil
}

func (g *Group) cpuV1() (CPU, error) {
	total, err := g.number("cpuacct.usage")
	if err != nil {
		return CPU{}, err
	}
	ticks, err := g.table("cpuacct.stat")
	if err != nil {
		return CPU{}, err
	}
	// Only the total is exact. It is split as the ticks are, in such a way that neither part ever falls.
	share := float64(ticks["system"]) / float64(max(ticks["user"]+ticks["system"], 1))
	g.mu.Lock()
	defer g.mu.Unlock()
	if added := time.Duration(total) - g.cpu.User - g.cpu.System; added > 0 {
		system := min(max(time.Duration(share*float64(total))-g.cpu.System, 0), added)
		g.cpu.System += system
		g.cpu.User += added - system
	}
	return g.cpu, nil
}

// OOMKills counts a group's processes that the kernel killed for want of memory.
type OOMKills struct {
	// Own were killed at the group's limit.
	Own int
	// Node were killed at an outer limit, or because the machine ran out.
	Node int
}

// OOMKills needs nobody to have been watching. The kernel counts both kinds as one, so they are told
// apart by whether the group has met its own limit, and by the kernel's log as far as that reaches back.
func (g *Group) OOMKills() (OOMKills, error) {
	name := "memory.oom_control"
	if g.Unified != "" {
		name = "memory.events"
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	events, err := g.table(name)
	if err != nil {
		return g.ooms, err
	}
	total := int(events["oom_kill"])
	if total <= g.ooms.Own+g.ooms.Node {
		return g.ooms, nil
	}
	mostOwn := int(events["oom"])
	if g.Unified == "" {
		if mostOwn, err = g.mostOwnV1(total); err != nil {
			return g.ooms, err
		}
	}
	node := max(g.ooms.Node, total-mostOwn, g.loggedNodeKills())
	g.ooms.Node = min(node, total-g.ooms.Own)
	g.ooms.Own = total - g.ooms.Node
	return g.ooms, nil
}

// mostOwnV1 bounds how many of the kills were at the group's own limit: none if it never came near.
func (g *Group) mostOwnV1(kills int) (int, error) {
	peak, err := g.number("memory.max_usage_in_bytes")
	if err != nil {
		return 0, err
	}
	limit, err := g.number("memory.limit_in_bytes")
	// The charge that failed may have been for a huge page, and does not count towards the peak.
	const slack = 4 << 20
	if peak < limit-slack {
		return 0, err
	}
	return kills, err
}

// loggedNodeKills settles the case that counters cannot: page cache alone brings a group to its limit.
// A log that cannot be read tells of no kills.
func (g *Group) loggedNodeKills() (kills int) {
	fd, err := unix.Open("/dev/kmsg", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()
	suffix := "/" + strings.TrimPrefix(g.Path, "/")
	buf := make([]byte, 8192)
	for {
		n, err := unix.Read(fd, buf)
		if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EINTR) { // EPIPE: the log overtook us.
			continue
		}
		if err != nil || n == 0 {
			return kills
		}
		_, message, _ := strings.Cut(string(buf[:n]), ";")
		if !strings.HasPrefix(message, "oom-kill:") {
			continue
		}
		if strings.HasSuffix(logField(message, "task_memcg"), suffix) && !strings.HasSuffix(logField(message, "oom_memcg"), suffix) {
			kills++
		}
	}
}

func logField(message, key string) string {
	_, rest, _ := strings.Cut(message, ","+key+"=")
	value, _, _ := strings.Cut(rest, ",")
	return value
}
