package share_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// worker writes until /stop-writing exists, reads until /stop-reading does, and ends at any error.
const worker = `
import os
def work():
    kept = os.open("/out/kept", os.O_CREAT | os.O_RDWR); os.unlink("/out/kept"); os.write(kept, b"kept")
    log, n = open("/out/log", "ab", 0), 0
    while not os.path.exists("/stop-writing"):
        os.mkdir("/out/a"); os.rename("/out/a", "/out/b"); os.rmdir("/out/b")
        log.write(b"%d\n" % n); n += 1
    open("/out/count", "x").write(str(n))
    while not os.path.exists("/stop-reading"):
        assert open("/out/in/data", "rb").read() == b"0123456789" * 30000
    return os.pread(kept, 9, 0).decode()
try: result = work()
except Exception as e: result = repr(e)
open("/result", "w").write(result)
`

func TestBusyVolumesInAMicroVM(t *testing.T) {
	q, bin := toolchaintest.QEMU(t), toolchaintest.Binaries(t, "paddock-init", "paddock-guest")
	cache, err := toolchain.FromEnv().Path()
	require.NoError(t, err)
	config := qemu.Config{
		Root: q.Root, QEMU: q.Binary, Kernel: toolchaintest.Kernel(t), Accelerator: qemu.Emulation,
		Init: filepath.Join(bin, "paddock-init"), Agent: filepath.Join(bin, "paddock-guest"), Disks: filepath.Join(cache, "test", "disks"),
	}
	out, in, other := t.TempDir(), t.TempDir(), t.TempDir()
	h := conformance.NewHost(t, func(t *testing.T, dir string) conformance.Runtime {
		config.Dir = dir
		r, err := qemu.New(config)
		require.NoError(t, err)
		return r
	})
	write(t, in, "data", strings.Repeat("0123456789", 30000))
	write(t, in, "worker.py", worker)
	spec := h.Spec()
	spec.Mounts = []sandbox.Mount{{Source: out, Target: "/out"}, {Source: in, Target: "/out/in", ReadOnly: true}}
	g := h.Boot(spec)
	g.Sh("python3 -IS /out/in/worker.py >/dev/null 2>&1 &")

	read := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(out, name))
		return string(text)
	}
	awaitLines := func() {
		before := len(read("log"))
		h.Eventually("the worker writes", func() bool { return len(read("log")) > before })
	}
	awaitLines()
	g.Save()
	for range 3 {
		awaitLines()
		require.NoError(t, g.Client.Close())
		g.Detach()
		h.Reopen()
		g = h.Adopt(spec)
	}
	awaitLines()
	g.Sh(": >/stop-writing")
	h.Eventually("the worker stops writing", func() bool { return read("count") != "" })
	lines := strings.Fields(read("log"))
	require.Equal(t, read("count"), strconv.Itoa(len(lines)))
	for i, line := range lines {
		require.Equal(t, strconv.Itoa(i), line)
	}

	// The copy's outer volume is a new one, with no directory for the inner.
	spec.Mounts = []sandbox.Mount{{Source: other, Target: "/out"}, spec.Mounts[1]}
	for _, g := range []*conformance.Guest{g, h.Restore(spec, g.Save())} {
		require.Equal(t, "kept", g.Sh(": >/stop-reading; until test -s /result; do sleep 1; done; cat /result"))
	}
}
