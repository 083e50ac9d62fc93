package qemu

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/jail"
)

// The bounds of a Shape.
const (
	MinMemoryMB = control.MinMemoryMB
	MinDiskMB   = disk.MinBlankMB
	// MaxVCPUs is as many as the machine's interrupt controller can address.
	MaxVCPUs = 255
)

const (
	consoleID    = "console"
	consoleBytes = 16 << 10
	// maxDevicesBytes bounds the state of a machine's devices, which is about 100 KiB and 10 more for each CPU.
	maxDevicesBytes = 16 << 20
)

// An emulated guest spends most of its time in having code translated.
const (
	// emulator has room for the code of a shell and an interpreter, and takes it only as needed.
	emulator = "tcg,tb-size=128"
	// emulatedCPU lacks what a kernel would use at great cost: more levels of page tables, copies a byte
	// at a time, and protections.
	emulatedCPU = "max,la57=off,svm=off,erms=off,fsrm=off,smap=off,mpx=off,pku=off"
	// emulatedKernel trusts its clock, and skips defences that mean nothing here. At random addresses a
	// program would be translated anew each time that it runs.
	emulatedKernel = "tsc=reliable no_timer_check mitigations=off noreplace-smp norandmaps"
)

// CheckShape says why a microVM cannot have the shape, if it cannot.
func CheckShape(shape sandbox.Shape) error {
	switch err := state.CheckShape(shape); {
	case err != nil:
		return err
	case shape.MemoryMB < MinMemoryMB:
		return fmt.Errorf("memory is %d MB, and a microVM needs at least %d", shape.MemoryMB, MinMemoryMB)
	case shape.DiskMB < MinDiskMB:
		return fmt.Errorf("disk_mb is %d, and a microVM needs at least %d", shape.DiskMB, MinDiskMB)
	case shape.VCPUs > MaxVCPUs:
		return fmt.Errorf("vcpus is %d, and a microVM can have at most %d", shape.VCPUs, MaxVCPUs)
	}
	return nil
}

func checkSpec(spec sandbox.Spec) (sandbox.Spec, error) {
	if err := CheckShape(spec.Shape); err != nil {
		return spec, err
	}
	if len(spec.GPUs) > 0 {
		return spec, errors.New("a microVM cannot be given a GPU")
	}
	return state.CheckSpec(spec)
}

// limits only stop a QEMU that has gone wrong, since a guest cannot have more than its machine does.
func (r *Runtime) limits(of machineSpec, weight int) cgroup.Limits {
	ram := of.ramBytes()
	if r.version.before(mapsReadOnly) {
		ram *= 2 // The first guest to touch a hole in a sealed base pays for that page too.
	}
	return cgroup.Limits{
		CPUs:        of.Shape.VCPUs,
		Weight:      weight,
		MemoryBytes: ram + ram/64 + int64(256+4*of.Shape.VCPUs)<<20,
		// QEMU has up to 64 threads for its disks.
		Tasks: 128 + of.Shape.VCPUs,
	}
}

// machine is QEMU's command line, with the files that it names. No text from outside enters it: every
// file has a fixed name in the jail.
type machine struct{ jail.Jail }

func (m *machine) add(flag, format string, args ...any) {
	m.Args = append(m.Args, flag, fmt.Sprintf(format, args...))
}

func (r *Runtime) newMachine(shape sandbox.Shape, dir string) *machine {
	m := &machine{jail.Jail{Root: r.config.Root, Dir: dir, MaxFileBytes: max(int64(shape.DiskMB)<<20, maxDevicesBytes)}}
	m.Args = []string{
		r.config.QEMU, "-nodefaults", "-no-user-config", "-display", "none", "-nic", "none",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		// Pages that were merged would let one guest learn what another holds.
		"-machine", "microvm,pit=off,pic=off,rtc=on,memory-backend=ram,mem-merge=off",
		"-smp", strconv.Itoa(shape.VCPUs),
		// QEMU outlives its guest, so that whoever comes next can ask it why.
		"-action", "reboot=shutdown,shutdown=pause",
		"-global", "virtio-mmio.force-legacy=false",
		// A saved state of the devices alone has no such section.
		"-global", "migration.send-configuration=off",
		"-device", "virtio-serial-device,max_ports=4",
	}
	m.add("-chardev", "ringbuf,id=%s,size=%d", consoleID, consoleBytes)
	m.add("-serial", "chardev:%s", consoleID)
	if r.config.Accelerator == KVM {
		m.Devices = []string{kvmDevice}
		m.Args = append(m.Args, "-accel", "kvm", "-cpu", "host,vmx=off,svm=off")
	} else {
		m.Args = append(m.Args, "-accel", emulator, "-cpu", emulatedCPU)
	}
	return m
}

func (m *machine) addMonitor(listener *os.File) {
	m.add("-chardev", "socket,id=monitor,fd=%d,server=on,wait=off", m.Pass("monitor", listener))
	m.add("-mon", "chardev=monitor,mode=control")
}

func (m *machine) addPort(name string, toGuest, fromGuest *os.File) {
	m.Give(name+toSuffix, toGuest)
	m.Give(name+fromSuffix, fromGuest)
	m.add("-chardev", "pipe,id=%s,path=%s", name, jail.Path(name))
	m.add("-device", "virtserialport,chardev=%s,name=%[1]s", name)
}

func (m *machine) addLayers(images disk.Images) {
	for i, image := range images {
		name := control.LayerDisk(i)
		m.add("-blockdev", "driver=file,node-name=%s,filename=%s,read-only=on,locking=off", name, m.Show(name, image.File))
		m.add("-device", "virtio-blk-device,drive=%s,serial=%[1]s", name)
	}
}

// addWritable never syncs the disk, which does not outlive the host's kernel. If the host's own disk is
// full, QEMU stops the machine at the write, and retryWrites takes over.
func (m *machine) addWritable(f *os.File) {
	const name = control.WritableDisk
	m.add("-blockdev", "driver=file,node-name=%s,filename=%s,cache.no-flush=on,discard=unmap,locking=off", name, m.Give(name, f))
	m.add("-device", "virtio-blk-device,drive=%s,serial=%[1]s,werror=enospc,rerror=report", name)
}

// addKernel has the machine boot. Under KVM a guest is told the rate of its clock by other means.
func (m *machine) addKernel(of machineSpec, kernel, initramfs *os.File) {
	line := control.CommandLine
	if of.TSCKHz != 0 {
		line += fmt.Sprintf(" tsc_early_khz=%d %s", of.TSCKHz, emulatedKernel)
	}
	m.add("-m", "%d", of.RAMMB)
	m.add("-object", "memory-backend-ram,id=ram,size=%d,merge=off", of.ramBytes())
	m.Args = append(m.Args, "-kernel", m.Show(kernelFile, kernel), "-initrd", m.Show(initramfsFile, initramfs), "-append", line)
}

// addBase has the machine map a snapshot's memory copy-on-write, and wait for the rest of its state.
func (m *machine) addBase(of machineSpec, base *os.File, sealed bool) {
	access := ",readonly=on,rom=off"
	if sealed {
		access = ""
	}
	m.add("-m", "%d", of.RAMMB)
	m.add("-object", "memory-backend-file,id=ram,size=%d,merge=off,mem-path=%s,share=off%s", of.ramBytes(), m.Show(memoryFile, base), access)
	m.add("-incoming", "defer")
}
