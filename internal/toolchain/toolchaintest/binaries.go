// Package toolchaintest gives tests the real things: this checkout's binaries, QEMU and a kernel, and
// Consul and Vault servers on loopback. What is missing is installed or fails the test;
// nothing is skipped.
package toolchaintest

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/gofrs/flock"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

var mainPackages = map[string]string{
	"paddock":              "./cmd/paddock",
	"paddock-guest":        "./cmd/paddock-guest",
	"paddock-sentry":       "./cmd/paddock-sentry",
	"paddock-init":         "./cmd/paddock-init",
	"nomad-driver-paddock": "./plugins/nomad-driver-paddock",
	"gpuplugin":            "./plugins/internal/gpuplugin",
}

var build struct {
	mu   sync.Mutex
	root string // of the checkout
	dir  string
	done map[string]bool
}

// startDir is read before any test can change directory.
var startDir, _ = os.Getwd()

// Binaries builds the named programs, statically, and returns the directory that has them.
// Each is built once for a test process. The directory outlives the process, so that Go can skip
// the link when nothing changed; it is shared, may hold the other programs, and must not be written to.
func Binaries(t testing.TB, names ...string) string {
	t.Helper()
	build.mu.Lock()
	defer build.mu.Unlock()
	if build.dir == "" {
		list := exec.Command("go", "list", "-m", "-f", "{{.Dir}}")
		list.Dir = startDir
		out, err := list.Output()
		require.NoError(t, err, "find the checkout")
		cache, err := toolchain.FromEnv().Path()
		require.NoError(t, err)
		build.root = strings.TrimSpace(string(out))
		sum := sha256.Sum256([]byte(build.root))
		build.dir = filepath.Join(cache, "test", fmt.Sprintf("%x", sum[:6]))
		build.done = map[string]bool{}
	}
	for _, name := range names {
		if !build.done[name] {
			require.Contains(t, mainPackages, name)
			require.NoError(t, compile(build.root, build.dir, name))
			build.done[name] = true
		}
	}
	return build.dir
}

// Binary is Binaries for one program, and returns its path.
func Binary(t testing.TB, name string) string {
	t.Helper()
	return filepath.Join(Binaries(t, name), name)
}

// compile replaces dir/name by rename, and only if it changed, since other test processes may be running it.
func compile(root, dir, name string) error {
	work := dir + ".work"
	for _, d := range []string{dir, work} {
		if err := os.MkdirAll(d, 0o755); err != nil {
			return err
		}
	}
	staged, final := filepath.Join(work, name), filepath.Join(dir, name)
	lock := flock.New(staged + ".lock")
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()

	// Go leaves an output that is up to date in place, and unlinks any other before it writes.
	cmd := exec.Command("go", "build", "-o", staged, mainPackages[name])
	cmd.Dir = root
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build %s: %w\n%s", name, err, out)
	}
	next := staged + ".next"
	if err := os.RemoveAll(next); err != nil {
		return err
	}
	if err := os.Link(staged, next); err != nil {
		return err
	}
	// Between two links to one file, rename does nothing and leaves both.
	defer os.Remove(next)
	return os.Rename(next, final)
}
