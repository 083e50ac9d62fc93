package cgroup

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"
)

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
