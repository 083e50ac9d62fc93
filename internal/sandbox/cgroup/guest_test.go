package cgroup_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// A controller belongs to one version of cgroups at a time. So a host on v1 tests v2 in an emulated
// guest, whose init is this package's test binary.

const inGuest = "PADDOCK_CGROUP_GUEST"

func TestMain(m *testing.M) {
	if os.Getpid() != 1 || os.Getenv(inGuest) == "" {
		os.Exit(m.Run())
	}
	if err := errors.Join(
		unix.Mount("dev", "/dev", "devtmpfs", 0, ""),
		unix.Mount("proc", "/proc", "proc", 0, ""),
		unix.Mount("cgroup", cgroup.Mountpoint, "cgroup2", 0, ""),
	); err != nil {
		fmt.Println("mount:", err)
	} else {
		fmt.Println("exit status", m.Run())
	}
	_ = unix.IoctlSetInt(1, unix.TCSBRK, 1) // Waits until the console has sent everything.
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
}

// runInGuest runs all of this package's tests on cgroup v2, and returns their output.
func runInGuest(t *testing.T) string {
	qemu, kernel, dir := toolchaintest.QEMU(t), toolchaintest.Kernel(t), t.TempDir()
	base, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	tests := filepath.Join(dir, "tests")
	build := exec.CommandContext(t.Context(), "go", "test", "-c", "-vet=off", "-ldflags=-s -w", "-o", tests)
	build.Env = append(build.Environ(), "CGO_ENABLED=0")
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s", out)

	var root initramfs
	for _, name := range []string{"dev", "proc", "tmp", "sys", "sys/fs", "sys/fs/cgroup", "bin", "lib", "lib64"} {
		root.add(name, unix.S_IFDIR, nil)
	}
	libraries := filepath.Join(base, "usr/lib/x86_64-linux-gnu")
	files := map[string]string{
		"init": tests, "bin/sh": filepath.Join(base, "bin/dash"),
		"lib/libc.so.6": filepath.Join(libraries, "libc.so.6"), "lib64/ld-linux-x86-64.so.2": filepath.Join(libraries, "ld-linux-x86-64.so.2"),
	}
	for _, program := range []string{"head", "tail", "sleep"} {
		files[path.Join("bin", program)] = filepath.Join(base, "usr/bin", program)
	}
	for name, source := range files {
		data, err := os.ReadFile(source)
		require.NoError(t, err)
		root.add(name, unix.S_IFREG, data)
	}
	root.add("TRAILER!!!", 0, nil)
	initrd := filepath.Join(dir, "initrd")
	require.NoError(t, os.WriteFile(initrd, root.Bytes(), 0o644))

	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	// Without a rate for its clock the kernel may hang. No test minds that this one is wrong.
	const commandLine = "console=ttyS0 loglevel=1 reboot=t panic=-1 tsc_early_khz=2500000 tsc=reliable no_timer_check cryptomgr.notests " +
		"mitigations=off PATH=/bin " + inGuest + "=1 -- -test.v"
	guest := exec.CommandContext(ctx, qemu.Program(toolchain.QEMUSystem),
		"-M", "microvm,pit=off,pic=off,rtc=on", "-accel", "tcg", "-cpu", "max", "-m", "256",
		"-nodefaults", "-no-user-config", "-display", "none", "-nic", "none", "-no-reboot", "-serial", "stdio",
		"-kernel", filepath.Join(kernel, "vmlinuz"), "-initrd", initrd, "-append", commandLine)
	// Pdeathsig fires when the starting thread ends, so that thread must stay ours.
	guest.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	out, err = guest.CombinedOutput()
	t.Logf("the guest's console:\n%s", out)
	require.NoError(t, err)
	return string(out)
}

// initramfs is a cpio archive in the "newc" format.
type initramfs struct{ bytes.Buffer }

func (a *initramfs) add(name string, kind int, data []byte) {
	a.WriteString("070701")
	for _, field := range []int{a.Len(), kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(a, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		a.Write(part)
		a.Write(make([]byte, -a.Len()&3))
	}
}
