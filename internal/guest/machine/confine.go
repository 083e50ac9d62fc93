package machine

import (
	"fmt"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/internal/bpf"
	"github.com/paddock-rl/paddock/internal/guest/machine/control"
)

// A grade relies on root in the sandbox staying there: it must not gain capabilities, nor change a file other than
// through the overlay. This file closes the two ways out that a container's runtime closes too.

// serveName is the name under which init runs itself again, once it has left the kernel's mount namespace.
const serveName = "paddock-machine"

// leaveKernelNamespace makes all later mounts invisible to the programs that the kernel starts by itself. Those have
// every capability, and the sandbox's root can name them, as in /proc/sys/kernel/core_pattern. They now find only init
// and the agent, which both refuse to run. A namespace belongs to a thread, so only an exec moves the whole process.
func leaveKernelNamespace() error {
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	return fmt.Errorf("run %s: %w", control.InitPath, syscall.Exec(control.InitPath, []string{serveName}, os.Environ()))
}

// denyDevices keeps the sandbox from opening the disks and the ports, whose files root can make with mknod.
func denyDevices() error {
	const (
		set         = unix.BPF_ALU64 | unix.BPF_MOV | unix.BPF_K
		load        = unix.BPF_LDX | unix.BPF_MEM | unix.BPF_W
		skipIfAny   = unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K
		skipIfBelow = unix.BPF_JMP | unix.BPF_JLT | unix.BPF_K
		exit        = unix.BPF_JMP | unix.BPF_EXIT

		// Registers.
		allowed, request, field = 0, 1, 2
		// Offsets in a struct bpf_cgroup_dev_ctx.
		accessAndType, major = 0, 4
		// The kernel gives the ports a major number as they appear, which is never below this.
		firstDynamicMajor = 234
	)
	err := bpf.Attach(unix.BPF_PROG_TYPE_CGROUP_DEVICE, unix.BPF_CGROUP_DEVICE, []bpf.Instruction{
		bpf.Op(set, allowed, 0, 0, 1),
		bpf.Op(load, field, request, accessAndType, 0),
		bpf.Op(skipIfAny, field, 0, 4, unix.BPF_DEVCG_ACC_MKNOD<<16),
		bpf.Op(skipIfAny, field, 0, 2, unix.BPF_DEVCG_DEV_BLOCK),
		bpf.Op(load, field, request, major, 0),
		bpf.Op(skipIfBelow, field, 0, 1, firstDynamicMajor),
		bpf.Op(set, allowed, 0, 0, 0),
		bpf.Op(exit, 0, 0, 0, 0),
	}, sandboxCgroup)
	if err != nil {
		return fmt.Errorf("the guest's kernel needs CONFIG_CGROUP_BPF to keep root from writing to the disk unseen: %w", err)
	}
	return nil
}
