package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
)

// Limits is what a group may use. It may never use swap.
type Limits struct {
	CPUs int
	// Weight is the share of a busy CPU, in Nomad's MHz.
	Weight      int
	MemoryBytes int64
	// Tasks counts processes and threads.
	Tasks int
}

const cpuPeriodMicros = 100_000

func (g *Group) limit(l Limits) error {
	quota := l.CPUs * cpuPeriodMicros
	var err error
	if g.Unified != "" {
		err = errors.Join(
			write(g.file("cpu.max"), fmt.Sprintf("%d %d", quota, cpuPeriodMicros)),
			optional(write(g.file("memory.swap.max"), 0)),
		)
	} else {
		err = errors.Join(
			write(g.file("cpu.cfs_period_us"), cpuPeriodMicros),
			write(g.file("cpu.cfs_quota_us"), quota),
			write(g.file("memory.swappiness"), 0),
		)
	}
	return errors.Join(err, write(g.file("pids.max"), l.Tasks), g.SetWeight(l.Weight), g.SetMemory(l.MemoryBytes), g.weighParent())
}

// weighParent gives the sandboxes together four times the kernel's default weight, which leaves a fifth of a saturated
// host to its services. At the default, those would halve the speed of a verifier. A weight that was set stays.
func (g *Group) weighParent() error {
	name, standard := "cpu.shares", 1024
	if g.Unified != "" {
		name, standard = "cpu.weight", 100
	}
	file := filepath.Join(filepath.Dir(filepath.Dir(g.file(name))), name)
	weight, err := read(file)
	if err != nil || weight != strconv.Itoa(standard) {
		return optional(err)
	}
	return write(file, 4*standard)
}

// optional forgives the lack of a file that only some kernels have.
func optional(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

// SetWeight changes Limits.Weight. Both versions scale it linearly, so that ratios between groups hold.
func (g *Group) SetWeight(weight int) error {
	if g.Unified != "" {
		return write(g.file("cpu.weight"), min(max(weight/10, 1), 10_000))
	}
	return write(g.file("cpu.shares"), min(max(weight, 2), 262_144))
}

// SetMemory changes Limits.MemoryBytes.
func (g *Group) SetMemory(bytes int64) error { return write(g.MemoryLimitFile(), bytes) }

// MemoryLimitFile is where SetMemory writes, for a runtime that must have another program do it.
func (g *Group) MemoryLimitFile() string {
	if g.Unified != "" {
		return g.file("memory.max")
	}
	return g.file("memory.limit_in_bytes")
}

// HitTaskLimit reports whether a fork has ever failed at the group's own limit.
func (g *Group) HitTaskLimit() (bool, error) {
	events, err := g.table("pids.events")
	if err != nil || events["max"] == 0 {
		return false, err
	}
	// The event may have come from an outer limit. Only Linux 6.1 and later can rule that out.
	peak, err := g.number("pids.peak")
	if err != nil {
		return true, optional(err)
	}
	limit, err := g.number("pids.max")
	return peak >= limit, err
}
