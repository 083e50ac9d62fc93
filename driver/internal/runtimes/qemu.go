package runtimes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
)

const defaultBinary = "/usr/bin/qemu-system-x86_64"

// QEMUConfig is the qemu block of the plugin's config.
type QEMUConfig struct {
	// Root is the directory tree that has QEMU with its libraries and firmware. The default is the host's.
	Root string `msgpack:"root"`
	// Binary is QEMU's path in Root. The default is where distributions put it.
	Binary string `msgpack:"binary"`
	// Kernel is a directory with a vmlinuz and its modules, as `paddock kernel` makes.
	Kernel string `msgpack:"kernel"`
	// Init is the path of paddock-init.
	Init string `msgpack:"init"`
	// AllowEmulation lets the node run microVMs where KVM does not work. That is no security boundary.
	AllowEmulation bool `msgpack:"allow_emulation"`
}

// Validate returns an error that names the setting at fault.
func (c QEMUConfig) Validate() error {
	switch {
	case !filepath.IsAbs(c.Kernel):
		return fmt.Errorf("qemu.kernel must be the absolute path of a directory such as `paddock kernel` makes, not %q", c.Kernel)
	case c.Root != "" && !filepath.IsAbs(c.Root):
		return fmt.Errorf("qemu.root must be an absolute path, not %q", c.Root)
	case c.Binary != "" && !filepath.IsAbs(c.Binary):
		return fmt.Errorf("qemu.binary must be an absolute path, not %q", c.Binary)
	}
	return nil
}

// microVMs is a build of QEMU.
type microVMs struct {
	*qemu.Runtime
	finding qemu.Finding
}

func statusOf(r Runtime) Status {
	status := Status{Info: r.Info()}
	if vms, ok := r.(microVMs); ok {
		status.Accelerator, status.NoKVM = string(vms.finding.Accelerator), vms.finding.NoKVM
	}
	return status
}

// qemu copies all but QEMU, which needs its libraries and firmware. Its snapshots last for a release series.
func (c Config) qemu() family {
	const kernelDir = "kernel"
	block := *cmp.Or(c.QEMU, &QEMUConfig{})
	agent, init := c.agent(), program{"paddock-init", cmp.Or(block.Init, "paddock-init")}
	return family{
		name: QEMU, prefix: "qemu-v1-",
		describe: func(w io.Writer) error {
			k, kernelErr := kernel.Open(block.Kernel)
			initPath, initErr := init.find()
			agentPath, agentErr := agent.find()
			if err := cmp.Or(kernelErr, initErr, agentErr); err != nil {
				return err
			}
			return errors.Join(copyFile(w, k.Image), k.WriteInitramfs(w, initPath, agentPath))
		},
		fill: func(dir string) error {
			image, modules := filepath.Join(block.Kernel, kernel.ImageName), filepath.Join(block.Kernel, kernel.ModulesName)
			return errors.Join(kernel.Assemble(filepath.Join(dir, kernelDir), image, modules), init.copyInto(dir), agent.copyInto(dir))
		},
		open: func(ctx context.Context, programs, state string) (Runtime, error) {
			config := qemu.Config{
				Root: block.Root, QEMU: cmp.Or(block.Binary, defaultBinary), Kernel: filepath.Join(programs, kernelDir),
				Init: filepath.Join(programs, init.name), Agent: filepath.Join(programs, agent.name),
				Dir: state, Cgroup: sharedCgroup, Disks: filepath.Join(c.StateDir, "disks"), Logger: c.Logger,
			}
			finding, err := qemu.Probe(ctx, config, block.AllowEmulation)
			if err != nil {
				return nil, fmt.Errorf("%w; for trusted code alone, set qemu.allow_emulation", err)
			}
			config.Accelerator = finding.Accelerator
			if finding.Accelerator != qemu.KVM {
				c.Logger.Warn("microVMs run under emulation, which is no security boundary", "reason", finding.NoKVM)
			}
			r, err := qemu.New(config)
			return microVMs{r, finding}, err
		},
		purge: func(ctx context.Context, state string) error {
			return qemu.Purge(ctx, qemu.Config{Dir: state, Cgroup: sharedCgroup})
		},
	}
}
