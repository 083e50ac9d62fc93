package devcluster

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// findQEMU returns the nodes' qemu block. It installs nothing, since most clusters never run a microVM.
func findQEMU(agent string) (*driver.QEMUConfig, error) {
	cache := toolchain.FromEnv()
	program, err := cache.FindQEMU()
	var kernel string
	if err == nil {
		kernel, err = cache.FindKernel()
	}
	if errors.Is(err, toolchain.ErrMissing) {
		return nil, errors.New("QEMU or the guest kernel is not installed: run `paddock setup`")
	} else if err != nil {
		return nil, err
	}
	// It must be of the same build as the agent.
	init, err := exec.LookPath(filepath.Join(filepath.Dir(agent), "paddock-init"))
	if err != nil {
		return nil, fmt.Errorf("paddock-init is not in %s: run `make build`", filepath.Dir(agent))
	}
	return &driver.QEMUConfig{Root: program.Root, Binary: program.Binary, Kernel: kernel, Init: init, AllowEmulation: true}, nil
}

// QEMU returns the nodes' qemu block, which is nil with NoMicroVMs, and the path of their agent.
func (c *Cluster) QEMU() (block *driver.QEMUConfig, agent string) {
	return c.qemu, c.programs["paddock-guest"]
}
