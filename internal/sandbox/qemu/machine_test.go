package qemu_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
)

func file(h *conformance.Host, id, name string) string {
	return filepath.Join(h.Dir, "sandboxes", id, name)
}

func readFile(h *conformance.Host, path string) string {
	data, err := os.ReadFile(path)
	require.NoError(h, err)
	return string(data)
}

func stat(h *conformance.Host, path string) os.FileInfo {
	info, err := os.Stat(path)
	require.NoError(h, err)
	return info
}

// qemuIsConfined looks at what a guest would have if it took QEMU over.
func qemuIsConfined(h *conformance.Host) {
	g := h.Start(h.Spec())
	pids := h.PIDs(g.Spec.ID)
	require.Len(h, pids, 1)
	proc := fmt.Sprint("/proc/", pids[0])
	threads, err := filepath.Glob(proc + "/task/*/status")
	require.NoError(h, err)
	require.NotEmpty(h, threads)
	for _, thread := range threads {
		if status, err := os.ReadFile(thread); err == nil { // It may have ended.
			require.Contains(h, string(status), "\nSeccomp:\t2\n")
			require.Contains(h, string(status), "\nCapPrm:\t0000000000000000\n")
			require.NotContains(h, string(status), "\nUid:\t0\t")
		}
	}
	require.Empty(h, readFile(h, proc+"/environ"))
	require.NoFileExists(h, proc+"/root/dev/kvm")

	// Whatever file it holds is its own, or can be changed neither by that descriptor nor by opening it again.
	fds, err := filepath.Glob(proc + "/fd/*")
	require.NoError(h, err)
	var shared int
	for _, fd := range fds {
		target, err := os.Readlink(fd)
		require.NoError(h, err)
		info := stat(h, fd)
		require.False(h, info.IsDir(), target)
		own := strings.Contains(target, g.Spec.ID) && filepath.Base(target) != "memory" || strings.HasPrefix(target, "/memfd:stderr")
		if own || !strings.HasPrefix(target, "/") || !info.Mode().IsRegular() {
			continue
		}
		shared++
		if strings.HasPrefix(target, "/memfd:") {
			require.ErrorIs(h, os.WriteFile(fd, []byte("x"), 0), unix.EPERM, target)
			continue
		}
		link, err := os.Lstat(fd)
		require.NoError(h, err)
		require.Zero(h, link.Mode()&0o200, "%s is open for writing", target)
		require.Zero(h, info.Mode()&0o022, target)
		var owner unix.Stat_t
		require.NoError(h, unix.Stat(fd, &owner))
		require.Zero(h, owner.Uid, target)
	}
	require.GreaterOrEqual(h, shared, 2, "the memory and a layer")
	require.Regexp(h, `(?m) rw-p .*[/:]memory\b`, readFile(h, proc+"/maps"))
	require.NotRegexp(h, `(?m) r.-s .*[/:]memory\b`, readFile(h, proc+"/maps"))
}

// panicHasItsReason has the guest first write far more to its console than is kept.
func panicHasItsReason(h *conformance.Host) {
	g := h.Start(h.Spec())
	_, _ = g.Client.Run(h.Context(), conformance.Command(`echo 8 >/proc/sys/kernel/printk
		for i in {1..12}; do echo m >/proc/sysrq-trigger; done; echo c >/proc/sysrq-trigger`))
	h.RequireDeath(g, sandbox.CauseGuest)
	require.Contains(h, g.Death().Detail, "kernel panicked: sysrq triggered crash")
	require.ErrorContains(h, g.Snapshot(h.Context(), h.TempDir()), "kernel panicked")
}

// garbledControlIsTheGuests stands in for a guest's init, by taking its place at the port.
func garbledControlIsTheGuests(h *conformance.Host) {
	g := h.Start(h.Spec())
	path := file(h, g.Spec.ID, "control.out")
	require.NoError(h, errors.Join(os.Remove(path), unix.Mkfifo(path, 0o600)))
	port, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(h, err)
	done := make(chan struct{})
	defer func() {
		_ = port.Close()
		<-done
	}()
	go func() {
		defer close(done)
		_, _ = port.Write(bytes.Repeat([]byte("noise"), 4<<20))
	}()
	h.Reopen()
	s, err := h.Runtime.Adopt(h.Context(), g.Spec.ID)
	require.NoError(h, err)
	require.Error(h, s.Snapshot(h.Context(), h.TempDir()))
	h.RequireDeath(s, sandbox.CauseGuest)
}

func purgeRemovesWholeAndHalfMadeSandboxes(h *conformance.Host) {
	asleep, torn := h.Start(h.Spec()), h.Start(h.Spec())
	require.NoError(h, asleep.Sleep(true))
	require.NoError(h, os.Truncate(file(h, torn.Spec.ID, "record.json"), 10))
	bare := h.Spec().ID
	require.NoError(h, os.Mkdir(file(h, bare, ""), 0o700))
	h.Reopen()
	for _, id := range []string{torn.Spec.ID, bare} {
		s, err := h.Runtime.Adopt(h.Context(), id)
		require.NoError(h, err)
		h.RequireDeath(s, sandbox.CauseCrash)
	}

	require.NoError(h, h.Runtime.Close())
	for _, dir := range []string{h.Dir, filepath.Join(h.Dir, "missing")} {
		require.NoError(h, qemu.Purge(context.WithoutCancel(h.Context()), qemu.Config{Dir: dir}))
	}
	ids, err := h.Runtime.List()
	require.NoError(h, err)
	require.Empty(h, ids)
}
