package toolchain_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

func TestOwnProgramThatCannotBeBuilt(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	cache, dir := toolchain.Cache{Dir: t.TempDir()}, t.TempDir()
	_, err := cache.Own(t.Context(), dir, "paddock-guest")
	require.ErrorContains(t, err, "paddock-guest is neither in "+dir)

	require.NoError(t, os.Symlink("/bin/true", filepath.Join(dir, "paddock-guest")))
	_, err = cache.Own(t.Context(), dir, "paddock-guest")
	require.ErrorContains(t, err, "not static: build it with CGO_ENABLED=0")
}
