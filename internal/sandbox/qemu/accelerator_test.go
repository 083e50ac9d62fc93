package qemu_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// standIns returns a function that gives a config whose QEMU is testdata/standin under a name.
func standIns(t *testing.T) func(name string) qemu.Config {
	q, root := toolchaintest.QEMU(t), t.TempDir()
	for _, dir := range []string{"/usr", "/lib", "/lib64"} {
		require.NoError(t, errors.Join(os.Mkdir(root+dir, 0o755), unix.Mount(filepath.Join(q.Root, dir), root+dir, "", unix.MS_BIND, "")))
		t.Cleanup(func() { require.NoError(t, unix.Unmount(root+dir, unix.MNT_DETACH)) })
		require.NoError(t, unix.Mount("", root+dir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	}
	build := exec.CommandContext(t.Context(), "go", "build", "-o", root+"/opt/bin/standin", "./testdata/standin")
	build.Env = append(build.Environ(), "CGO_ENABLED=0")
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s", out)

	c := config(t, q, t.TempDir())
	return func(name string) qemu.Config {
		c.Root, c.QEMU = root, "/opt/bin/"+name
		if err := os.Link(root+"/opt/bin/standin", root+c.QEMU); !errors.Is(err, os.ErrExist) {
			require.NoError(t, err)
		}
		return c
	}
}

// pretendHost never names the real /dev/kvm, so no jail has it.
func pretendHost(t *testing.T, flags, device string, limit time.Duration) {
	info := filepath.Join(t.TempDir(), "cpuinfo")
	require.NoError(t, os.WriteFile(info, []byte("model name\t: Stand-in\nflags\t\t: fpu "+flags+"\n"), 0o644))
	qemu.PretendHost(t, info, device, limit)
}

func TestProbe(t *testing.T) {
	standIn := standIns(t)
	works := fmt.Sprint("works-", qemu.TSCKHz())
	requireNothingLeft := func(c qemu.Config) {
		left, err := filepath.Glob(filepath.Join(c.Dir, "probe", "*", "*"))
		require.NoError(t, err)
		require.Empty(t, left)
	}
	for _, host := range []struct {
		flags, device, program string
		limit                  time.Duration
		reason                 string
	}{
		{"svm_lock hypervisor", "/dev/zero", works, time.Hour, "neither vmx nor svm"},
		{"vmx", "/dev/no-such-kvm", works, time.Hour, "/dev/no-such-kvm"},
		{"svm", "/dev/zero", "fails", time.Hour, "failed to initialize kvm"},
		{"svm", "/dev/zero", "hangs", 200 * time.Millisecond, "did not boot within"},
	} {
		pretendHost(t, host.flags, host.device, host.limit)
		c := standIn(host.program)
		_, err := qemu.Probe(t.Context(), c, false)
		require.ErrorContains(t, err, "emulation is not allowed")
		require.ErrorContains(t, err, host.reason)
		found, err := qemu.Probe(t.Context(), c, true)
		require.NoError(t, err)
		require.Equal(t, qemu.Emulation, found.Accelerator)
		require.Contains(t, found.NoKVM, host.reason)
		requireNothingLeft(c)
	}

	// That the caller gave up says nothing of KVM.
	pretendHost(t, "vmx", "/dev/zero", time.Hour)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := qemu.Probe(ctx, standIn("hangs"), true)
	require.ErrorIs(t, err, context.DeadlineExceeded)

	// Once a guest has booted, none needs to again, until the build is another.
	for _, program := range []string{works, "fails"} {
		found, err := qemu.Probe(t.Context(), standIn(program), true)
		require.NoError(t, err)
		require.Equal(t, qemu.Finding{Accelerator: qemu.KVM}, found)
		requireNothingLeft(standIn(program))
	}
	pretendHost(t, "vmx avx", "/dev/zero", time.Hour)
	_, err = qemu.Probe(t.Context(), standIn("fails"), false)
	require.ErrorContains(t, err, "failed to initialize kvm")
}

func TestBadConfigsAreRefused(t *testing.T) {
	standIn := standIns(t)
	pretendHost(t, "hypervisor", "/dev/zero", time.Hour)
	for cause, spoil := range map[string]func(*qemu.Config){
		"must all be set":     func(c *qemu.Config) { c.Init = "" },
		"state directory":     func(c *qemu.Config) { c.Dir = "" },
		"the accelerator is":  func(c *qemu.Config) { c.Accelerator = "" },
		"neither vmx nor svm": func(c *qemu.Config) { c.Accelerator = qemu.KVM },
		"find QEMU":           func(c *qemu.Config) { c.QEMU = "/usr/bin/missing" },
		"7.2 or later":        func(c *qemu.Config) { *c = standIn("old") },
		"something else":      func(c *qemu.Config) { *c = standIn("stranger") },
		"paddock kernel":      func(c *qemu.Config) { c.Kernel = t.TempDir() },
	} {
		c := standIn("fails")
		spoil(&c)
		_, err := qemu.New(c)
		require.ErrorContains(t, err, cause)
	}
}
