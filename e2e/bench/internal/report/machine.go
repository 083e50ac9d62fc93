package report

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// Machine is where a run took place.
type Machine struct {
	CPU      string  `json:"cpu"`
	Cores    int     `json:"cores"`
	MemoryGB float64 `json:"memory_gb"`
	Kernel   string  `json:"kernel"`
	Cgroup   int     `json:"cgroup_version"`
	// Load is the average over the last minute.
	Load float64 `json:"load"`
}

// ThisMachine must be called before the run adds its own load.
func ThisMachine() (Machine, error) {
	m := Machine{Cores: runtime.NumCPU(), Cgroup: 1}
	var system unix.Sysinfo_t
	var name unix.Utsname
	cpus, err := os.ReadFile("/proc/cpuinfo")
	if err := cmp.Or(err, unix.Sysinfo(&system), unix.Uname(&name)); err != nil {
		return m, fmt.Errorf("describe this machine: %w", err)
	}
	m.CPU = runtime.GOARCH // arm64 names no model
	for line := range strings.Lines(string(cpus)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			m.CPU = strings.TrimSpace(value)
		}
	}
	m.MemoryGB = float64(system.Totalram) * float64(system.Unit) / 1e9
	m.Load = float64(system.Loads[0]) / (1 << unix.SI_LOAD_SHIFT)
	m.Kernel = unix.ByteSliceToString(name.Release[:])
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		m.Cgroup = 2
	}
	return m, nil
}

func (m Machine) String() string {
	return fmt.Sprintf("%s, %d cores, %.1f GB, Linux %s, cgroup v%d; load %.2f at the start.", m.CPU, m.Cores, m.MemoryGB, m.Kernel, m.Cgroup, m.Load)
}
