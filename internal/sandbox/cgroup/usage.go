package cgroup

import (
	"time"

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
