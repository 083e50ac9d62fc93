package agent

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

// victim is a process that was killed for memory, by the memoryGuard or by the guest's kernel.
type victim struct {
	name string
	// owner is noTag if it is not known.
	owner tag
	// The guard's victims have a pid, and the kernel's a number among its kills, from 1.
	pid, number int
}

// addVictim needs t.mu. The guard may strike again at a process that is slow to die.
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
