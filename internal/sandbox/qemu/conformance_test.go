package qemu_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func config(t *testing.T, q toolchain.QEMU, dir string) qemu.Config {
	bin := toolchaintest.Binaries(t, "paddock-init", "paddock-guest")
	cache, err := toolchain.FromEnv().Path()
	require.NoError(t, err)
	return qemu.Config{
		Root: q.Root, QEMU: q.Binary, Kernel: toolchaintest.Kernel(t), Accelerator: qemu.Emulation,
		Init: filepath.Join(bin, "paddock-init"), Agent: filepath.Join(bin, "paddock-guest"),
		// The image of the base root takes seconds to make.
		Dir: dir, Disks: filepath.Join(cache, "test", "disks"),
	}
}

// opener gets what the runtime needs at once, since it is also opened after a test's context has ended.
func opener(t *testing.T, q toolchain.QEMU) conformance.Open[*testing.T] {
	c := config(t, q, "")
	return func(t *testing.T, dir string) conformance.Runtime {
		c := c
		c.Dir = dir
		r, err := qemu.New(c)
		require.NoError(t, err)
		return r
	}
}

// ofEveryQEMU are the checks of all that this package does differently for QEMU's versions, or could be
// broken by a change in QEMU.
var ofEveryQEMU = []conformance.Case{
	{Name: "vm/confined", Run: qemuIsConfined},
	{Name: "vm/forks", Run: forksCopyOnlyWhatChanged},
	{Name: "vm/panic", Run: panicHasItsReason},
	{Name: "vm/interrupted", Run: interruptedSnapshotsLeaveTheGuestRunning},
}

func TestConformance(t *testing.T) {
	t.Parallel()
	conformance.Run(t, opener(t, toolchaintest.QEMU(t)), append([]conformance.Case{
		{Name: "vm/thaw", Run: nothingRunsBeforeTheThaw},
		{Name: "vm/traffic", Run: snapshotsUnderTraffic},
		{Name: "vm/foreign", Run: foreignSnapshotsAreRefused},
		{Name: "vm/garbled", Run: garbledControlIsTheGuests},
		{Name: "vm/full-disk", Run: writesWaitForAFullDisk},
		{Name: "vm/full-volume", Run: conformance.FullVolumeIsThePlatforms},
		{Name: "vm/purge", Run: purgeRemovesWholeAndHalfMadeSandboxes},
	}, ofEveryQEMU...)...)
}

func TestNewerQEMU(t *testing.T) {
	t.Parallel()
	conformance.RunCases(t, opener(t, toolchaintest.NewerQEMU(t)), ofEveryQEMU...)
}
