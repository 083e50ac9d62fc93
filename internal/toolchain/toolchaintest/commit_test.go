package toolchaintest_test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestBuildCommitExplainsAMissingHistory(t *testing.T) {
	t.Parallel()
	checkout := t.TempDir()
	require.NoError(t, exec.Command("git", "init", "--quiet", checkout).Run())
	_, err := toolchaintest.BuildCommit(t.Context(), toolchain.Cache{Dir: t.TempDir()}, checkout, "0123456789abcdef0123456789abcdef01234567")
	require.ErrorContains(t, err, "build Paddock 0123456")
	require.ErrorContains(t, err, "git fetch --unshallow")
}
