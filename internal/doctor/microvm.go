package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

const oldestQEMU = "7.2"

var qemuVersion = regexp.MustCompile(`^QEMU emulator version (\d+\.\d+\.\d+)`)

// withoutMicroVMs is a warning, as is every finding about QEMU, its kernel or KVM: gVisor pools need none of them.
func withoutMicroVMs(err error) Check {
	detail := "no microVMs: " + err.Error()
	switch {
	case errors.Is(err, toolchain.ErrNoMicroVMs):
		return warning(detail, "run gVisor pools on this host")
	case errors.Is(err, toolchain.ErrMissing):
		return warning(detail, runSetup)
	}
	return warning(detail, "correct the setting, then "+runSetup)
}

func (h Host) qemu(ctx context.Context) Check {
	found, err := h.Cache.FindQEMU()
	if err != nil {
		return withoutMicroVMs(err)
	}
	const cure = "set PADDOCK_QEMU to QEMU " + oldestQEMU + " or newer, or unset it and " + runSetup
	path := found.Program(toolchain.QEMUSystem)
	out, err := askVersion(ctx, path)
	if err != nil {
		return warning(fmt.Sprintf("no microVMs: %s does not run: %v", path, err), cure)
	}
	match := qemuVersion.FindStringSubmatch(out)
	if match == nil {
		return warning("no microVMs: "+path+" is not QEMU", cure)
	}
	detail := fmt.Sprintf("%s at %s", match[1], path)
	if isOlder(match[1], oldestQEMU) {
		return warning(detail+"; the oldest tested is "+oldestQEMU, cure)
	}
	if _, err := disk.FindMkfs(); err != nil {
		return warning(detail+"; no microVMs: "+err.Error(), "install e2fsprogs")
	}
	return ok(detail)
}

func (h Host) guestKernel() Check {
	dir, err := h.Cache.FindKernel()
	if err != nil {
		return withoutMicroVMs(err)
	}
	return ok(dir)
}

// kvm boots nothing. Some virtual hosts have a /dev/kvm that cannot run a stock kernel, and no vmx or svm.
func (h Host) kvm() Check {
	const lack = ", so microVMs run only under emulation, which is slow and no security boundary"
	flags, _ := h.row("/proc/cpuinfo", "flags") // other architectures have no such line
	if !slices.Contains(flags, "vmx") && !slices.Contains(flags, "svm") {
		return warning("the CPU has neither vmx nor svm"+lack, "use bare metal, or turn on nested virtualization")
	}
	if _, err := fs.Stat(h.Files, "dev/kvm"); err != nil {
		return warning("there is no /dev/kvm"+lack, "run 'modprobe kvm_intel' or 'modprobe kvm_amd'")
	}
	return ok("offered by the CPU and the kernel; 'paddock doctor --conformance' proves it")
}
