package qemu

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Accelerator is what runs a guest's code.
type Accelerator string

// The accelerators.
const (
	// KVM runs it on the CPU.
	KVM Accelerator = "kvm"
	// Emulation translates it. That is many times slower, and no security boundary.
	Emulation Accelerator = "emulation"
)

const (
	probeDir = "probe"
	// provenFile names the host's boot and the build in which KVM has booted a guest.
	provenFile = "proven"
)

// The host's side of KVM. Tests put stand-ins here.
var (
	cpuInfo   = "/proc/cpuinfo"
	kvmDevice = "/dev/kvm"
	// probeLimit is many times a boot. A KVM that interprets a stock kernel takes far longer, or for ever.
	probeLimit = 30 * time.Second
)

// check keeps QEMU from ever being started with a KVM that has no hardware under it.
func (a Accelerator) check() error {
	switch {
	case runtime.GOARCH != "amd64":
		return errors.New("microVMs need an x86-64 host")
	case a == Emulation:
		return nil
	case a != KVM:
		return fmt.Errorf("the accelerator is %q, and must be %q or %q", a, KVM, Emulation)
	}
	cpu, err := readCPU()
	if err != nil {
		return err
	}
	if !slices.Contains(cpu.flags, "vmx") && !slices.Contains(cpu.flags, "svm") {
		return errors.New("the CPU offers no virtualization (it has neither vmx nor svm)")
	}
	device, err := os.OpenFile(kvmDevice, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return device.Close()
}

type hostCPU struct {
	model string
	flags []string
}

func readCPU() (cpu hostCPU, err error) {
	info, err := os.ReadFile(cpuInfo)
	if err != nil {
		return cpu, err
	}
	for line := range strings.Lines(string(info)) {
		switch key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) {
		case "model name":
			cpu.model = strings.TrimSpace(value)
		case "flags":
			cpu.flags = strings.Fields(value)
			return cpu, nil
		}
	}
	return cpu, fmt.Errorf("%s lists no CPU features", cpuInfo)
}

// Finding is the result of Probe.
type Finding struct {
	Accelerator Accelerator
	// NoKVM says why the accelerator is not KVM.
	NoKVM string
}

// Probe chooses KVM if that boots a guest in time, and else Emulation if that is allowed. It starts
// nothing on a host without hardware for KVM, and remembers a success until the host reboots. It ignores
// config.Accelerator, and does not disturb a Runtime in config.Dir.
func Probe(ctx context.Context, config Config, allowEmulation bool) (Finding, error) {
	err := proveKVM(ctx, config)
	switch {
	case err == nil:
		return Finding{Accelerator: KVM}, nil
	case ctx.Err() != nil:
		return Finding{}, ctx.Err()
	case !allowEmulation:
		return Finding{}, fmt.Errorf("KVM does not work on this host, and emulation is not allowed: %w", err)
	}
	return Finding{Accelerator: Emulation, NoKVM: err.Error()}, nil
}

func proveKVM(ctx context.Context, config Config) (err error) {
	if err := KVM.check(); err != nil {
		return err
	}
	if config.Dir == "" {
		return errors.New("the state directory must be set")
	}
	config.Accelerator, config.Dir, config.Disks = KVM, filepath.Join(config.Dir, probeDir), ""
	if err := Purge(ctx, config); err != nil {
		return err
	}
	r, err := New(config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close(), os.RemoveAll(r.bootFile(""))) }()
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	proven, proof := filepath.Join(config.Dir, provenFile), "1 "+r.info.Build+" "+string(boot)
	if known, _ := os.ReadFile(proven); string(known) == proof {
		return nil
	}

	limited, cancel := context.WithTimeout(ctx, probeLimit)
	defer cancel()
	s, err := r.Boot(limited, sandbox.Spec{ID: "probe", Shape: sandbox.Shape{VCPUs: 1, MemoryMB: MinMemoryMB, DiskMB: MinDiskMB, Processes: 64}, Weight: 1000})
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("a guest did not boot within %v", probeLimit)
	} else if err != nil {
		return err
	}
	cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), answerLimit)
	defer cancel()
	return errors.Join(s.Kill(cleanup), os.WriteFile(proven, []byte(proof), 0o600))
}

// tscKHz is the rate of the host's time stamp counter. An emulated guest reads that very counter, and
// has nothing sound to measure it against: left to try, its kernel hangs. The host's kernel does not
// tell the rate, and the "cpu MHz" that it does tell is another on most hardware.
var tscKHz = sync.OnceValue(func() int {
	began, first := sampleTSC()
	time.Sleep(50 * time.Millisecond) // The error is some 50 ns in this.
	ended, last := sampleTSC()
	return int(math.Round(float64(last-first) / ended.Sub(began).Seconds() / 1000))
})

// sampleTSC reads both clocks at once: of many tries, it takes the one that was least interrupted.
func sampleTSC() (at time.Time, count uint64) {
	best := uint64(math.MaxUint64)
	for range 100 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if took := after - before; took < best {
			best, at, count = took, now, before+took/2
		}
	}
	return at, count
}
