package qemu

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/atomicfile"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/jail"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
)

// layout is raised whenever this package builds a machine in a way that older snapshots do not fit.
const layout = 1

// The files in boot/.
const (
	kernelFile    = "kernel"
	initramfsFile = "initramfs"
)

// version is a series of QEMU's releases. A snapshot loads in any release of the series that took it,
// so a distribution's security updates change no Build.
type version struct{ major, minor int }

var (
	oldestQEMU = version{7, 2}
	// mapsReadOnly is the first series that can map a file that it may not write.
	mapsReadOnly = version{8, 2}
)

func (v version) before(w version) bool {
	return cmp.Or(cmp.Compare(v.major, w.major), cmp.Compare(v.minor, w.minor)) < 0
}

// identify works out Info, and installs what a machine boots from.
func (r *Runtime) identify() error {
	if err := r.locateQEMU(); err != nil {
		return fmt.Errorf("find QEMU: %w", err)
	}
	release, err := r.askVersion()
	if err != nil {
		return fmt.Errorf("run %s --version: %w", filepath.Join(r.config.Root, r.config.QEMU), err)
	}
	if _, err := fmt.Sscanf(release, "%d.%d", &r.version.major, &r.version.minor); err != nil || r.version.before(oldestQEMU) {
		return fmt.Errorf("QEMU is version %q, and microVMs need %d.%d or later", release, oldestQEMU.major, oldestQEMU.minor)
	}
	boot, err := r.installBoot()
	if err != nil {
		return err
	}
	// An emulated CPU is the same on every host.
	var cpu hostCPU
	if r.config.Accelerator == KVM {
		if cpu, err = readCPU(); err != nil {
			return err
		}
	}
	build := sha256.Sum256(fmt.Appendln(nil, Name, layout, disk.Format, r.version, r.config.Accelerator, cpu, boot))
	r.info = sandbox.Info{Name: Name, Version: release, Build: hex.EncodeToString(build[:16]), OwnKernel: true, Emulated: r.config.Accelerator == Emulation}
	return nil
}

func (r *Runtime) locateQEMU() (err error) {
	c := &r.config
	if c.Root, err = state.RealPath(cmp.Or(c.Root, "/")); err != nil {
		return err
	}
	if c.Root != "/" {
		c.QEMU = filepath.Join("/", c.QEMU)
		_, err = os.Stat(filepath.Join(c.Root, c.QEMU))
		return err
	}
	if c.QEMU, err = exec.LookPath(c.QEMU); err == nil {
		c.QEMU, err = state.RealPath(c.QEMU)
	}
	return err
}

// askVersion also proves that this host can make a jail, and that QEMU runs in it.
func (r *Runtime) askVersion() (string, error) {
	output, err := state.MakeStderr()
	if err != nil {
		return "", err
	}
	defer func() { _ = output.Close() }()
	cell := jail.Cell{Root: r.config.Root, Dir: r.config.Dir, Args: []string{r.config.QEMU, "--version"}, Output: output, MaxFileBytes: 1 << 20}
	process, err := cell.Start(func(*pidfd.Process) error { return nil })
	if process != nil {
		defer process.Close()
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		if process.Wait(ctx) != nil {
			err = errors.Join(errors.New("it did not end within a minute"), process.Kill(), process.Wait(context.Background()))
		}
	}
	if err != nil {
		return "", err
	}
	line := state.OneLine(state.ReadStderr(output))
	rest, ok := strings.CutPrefix(line, "QEMU emulator version ")
	if !ok {
		return "", fmt.Errorf("it printed %q", line)
	}
	release, _, _ := strings.Cut(rest, " ")
	return release, nil
}

// installBoot makes copies, so that replacing the originals cannot change what this Runtime boots.
// It returns their digest.
func (r *Runtime) installBoot() (string, error) {
	k, err := kernel.Open(r.config.Kernel)
	if err != nil {
		return "", err
	}
	image, err := os.ReadFile(k.Image)
	if err != nil {
		return "", err
	}
	var initramfs bytes.Buffer
	if err := k.WriteInitramfs(&initramfs, r.config.Init, r.config.Agent); err != nil {
		return "", err
	}
	if err := errors.Join(install(r.bootFile(kernelFile), image), install(r.bootFile(initramfsFile), initramfs.Bytes())); err != nil {
		return "", fmt.Errorf("install the kernel: %w", err)
	}
	return fmt.Sprintf("%x %x", sha256.Sum256(image), sha256.Sum256(initramfs.Bytes())), nil
}

func (r *Runtime) bootFile(name string) string { return filepath.Join(r.config.Dir, "boot", name) }

// install replaces a file by a new one, since a machine that is booting may have the old one open.
func install(path string, data []byte) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(path, data, 0o644)
}
