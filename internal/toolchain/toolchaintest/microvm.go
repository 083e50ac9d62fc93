package toolchaintest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

// QEMU returns the QEMU that a local cluster uses.
func QEMU(t testing.TB) toolchain.QEMU {
	t.Helper()
	q, err := toolchain.FromEnv().QEMU(t.Context())
	require.NoError(t, err)
	return q
}

// NewerQEMU returns QEMU 10.
func NewerQEMU(t testing.TB) toolchain.QEMU {
	t.Helper()
	q, err := toolchain.FromEnv().NewerQEMU(t.Context())
	require.NoError(t, err)
	return q
}

// Kernel returns the kernel directory that a local cluster uses. It is shared, and must not be written to.
func Kernel(t testing.TB) string {
	t.Helper()
	dir, err := toolchain.FromEnv().Kernel(t.Context())
	require.NoError(t, err)
	return dir
}
