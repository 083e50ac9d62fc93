package qemu_test

import (
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
)

func writesWaitForAFullDisk(h *conformance.Host) {
	disk := h.OwnDisk()
	g := h.Start(h.Spec())
	g.Sh("head -c 4M /dev/urandom >/dev/shm/data")
	disk.Leave(1)
	command := conformance.Command("cp /dev/shm/data /data && sync /data && echo 1 >/proc/sys/vm/drop_caches && cmp /data /dev/shm/data")
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = g.Client.Run(h.Context(), command)
	}()
	h.Eventually("the wait is counted", func() bool { return g.DiskErrors() > 0 })
	g.RequireFinding(sandbox.CauseCrash, "disk")

	require.NoError(h, g.Client.Close())
	<-ended
	require.NoError(h, h.Runtime.Close())
	disk.Free()
	h.Reopen()
	g = h.Adopt(g.Spec)
	require.Positive(h, g.DiskErrors())
	result := g.Run(command)
	require.Zero(h, result.Exit.Code, "%s", result.Stderr)
}
