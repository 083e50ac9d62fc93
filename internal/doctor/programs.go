package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"

	goversion "github.com/hashicorp/go-version"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/tools"
)

const runSetup = "run 'paddock setup'"

// oldestTested are the versions that the tests run on where conda-forge supplies them.
var oldestTested = map[string]string{"nomad": "1.11", "consul": "1.7", "vault": "1.21"}

var (
	hashicorpVersion = regexp.MustCompile(`(?m)^\w+ v(\d+\.\d+\.\d+)`)
	// A gVisor release is named for its date, as in release-20260223.0, or 0.0~20221219.0 in Debian.
	runscRelease = regexp.MustCompile(`(?m)^runsc version \S*?(20\d{6})\.\d`)
)

// pinnedRunscMonth is when the pinned source was written, as in "202612".
var pinnedRunscMonth = regexp.MustCompile(`gvisor\.dev/gvisor v0\.0\.0-(\d{6})`).FindStringSubmatch(tools.RunscMod)[1]

func askVersion(ctx context.Context, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, "--version")
	cmd.Env = append(cmd.Environ(), "CHECKPOINT_DISABLE=1")
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	return string(out), err
}

// isOlder is also true of a version that cannot be parsed.
func isOlder(version, oldest string) bool {
	v, err := goversion.NewVersion(version)
	return err != nil || v.LessThan(goversion.Must(goversion.NewVersion(oldest)))
}

func (h Host) program(ctx context.Context, name string) Check {
	path, err := h.Cache.Find(name)
	if errors.Is(err, toolchain.ErrMissing) {
		return missing(err.Error(), runSetup)
	} else if err != nil {
		return missing(err.Error(), "correct the setting, then "+runSetup)
	}
	out, err := askVersion(ctx, path)
	replace := fmt.Sprintf("replace %s, or remove it and %s", path, runSetup)
	if err != nil {
		return missing(fmt.Sprintf("%s does not run: %v", path, err), replace)
	}
	if name == "runsc" {
		return h.runsc(path, out)
	}
	match := hashicorpVersion.FindStringSubmatch(out)
	if match == nil {
		return missing(path+" does not say what version it is", replace)
	}
	detail := fmt.Sprintf("%s at %s", match[1], path)
	if isOlder(match[1], oldestTested[name]) {
		return warning(detail+"; the oldest tested is "+oldestTested[name], replace)
	}
	return ok(detail)
}

func (h Host) runsc(path, says string) Check {
	const cure = "set PADDOCK_RUNSC to a recent gVisor release, or unset it to use paddock-sentry"
	if !strings.HasPrefix(says, "runsc version") {
		return missing(path+" is not runsc", cure)
	}
	match := runscRelease.FindStringSubmatch(says)
	if match == nil {
		return ok("a build from source at " + path)
	}
	detail := fmt.Sprintf("release %s at %s", match[1], path)
	if match[1] < pinnedRunscMonth {
		return warning(detail+", older than the gVisor in paddock-sentry", cure)
	}
	return ok(detail)
}

func (h Host) baseRoot() Check {
	dir, err := h.Cache.FindBaseRoot()
	if err != nil {
		return missing(err.Error(), runSetup+" as root")
	}
	return ok(dir)
}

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
