package snapshot_test

import (
	"flag"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

var full = flag.Bool("full", false, "measure deduplication on 20 snapshots of 200 MB")

func openGVisor(t *testing.T, dir string) conformance.Runtime {
	agent := filepath.Join(toolchaintest.Binaries(t, "paddock-guest"), "paddock-guest")
	r, err := gvisor.New(gvisor.Config{Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: agent, Dir: dir})
	require.NoError(t, err)
	return r
}

func TestGVisorSnapshotsCostWhatTheyChanged(t *testing.T) {
	megabytes, count := 40, 4
	if *full {
		megabytes, count = 200, 20
	}
	for _, lineage := range []string{"one sandbox", "restored children"} {
		t.Run(lineage, func(t *testing.T) {
			h, w := conformance.NewHost(t, openGVisor), newWorld(t)
			spec := h.Spec()
			spec.Shape.DiskMB = 512
			g := h.Boot(spec)
			g.Sh(fmt.Sprintf("mkdir /data && head -c %d /dev/urandom | split -b 1000000 - /data/", megabytes*1_000_000))
			const checksum = "cat /data/* | cksum"
			want := g.Sh(checksum)

			var one int64
			var stored snapshot.Stored
			cache := w.cache(t.TempDir(), 1)
			for i := range count {
				g.Sh(fmt.Sprintf("echo step >> /log; seq %d | sort -r > /work%d; ls -l /data /usr/bin > /tmp/list", 2000+i, i))
				id := fmt.Sprint("s", i)
				local, err := cache.Take(id, func(dir string) error { return g.Snapshot(t.Context(), dir) })
				require.NoError(t, err)
				stored, err = cache.Upload(t.Context(), id)
				require.NoError(t, err)
				if lineage == "restored children" {
					require.NoError(t, g.Kill(t.Context()))
					g = h.Restore(spec, local.Dir)
				}
				local.Release()
				if i == 0 {
					one = w.room()
				}
			}
			ratio := float64(w.room()) / float64(one)
			t.Logf("one snapshot takes %d bytes; %d take %.3f times that, in %d blobs", one, count, ratio, len(w.blobs()))
			require.Less(t, ratio, 1.5)

			local, err := w.cache(t.TempDir(), 0).Acquire(t.Context(), "last", stored.Digest)
			require.NoError(t, err)
			defer local.Release()
			require.Equal(t, fmt.Sprintf("%s\n%d", want, count), h.Restore(spec, local.Dir).Sh(checksum+"; wc -l < /log"))
		})
	}
}
