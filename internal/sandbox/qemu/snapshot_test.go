package qemu_test

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
)

func forksCopyOnlyWhatChanged(h *conformance.Host) {
	const sum = "cat /dev/shm/* /file | cksum"
	g := h.Start(h.Spec())
	base := stat(h, file(h, g.Spec.ID, "memory"))
	want := g.Sh("head -c 1M /dev/urandom | tee /file >/dev/shm/small; " + sum)
	small := g.Save()
	require.True(h, os.SameFile(base, stat(h, filepath.Join(small, "memory"))))
	require.Less(h, stat(h, filepath.Join(small, "changes")).Size(), int64(16<<20))
	require.NoError(h, g.Kill(h.Context()))

	g = h.Restore(g.Spec, small)
	require.Equal(h, want, g.Sh(sum))
	want = g.Sh("dd if=/dev/zero of=/dev/shm/large bs=1M count=33; " + sum)
	large := g.Save()
	require.False(h, os.SameFile(base, stat(h, filepath.Join(large, "memory"))))
	require.NoFileExists(h, filepath.Join(large, "changes"))
	require.NoError(h, g.Kill(h.Context()))

	require.Equal(h, want, h.Restore(g.Spec, large).Sh(sum))
}

// nothingRunsBeforeTheThaw has a process that never rests note the time and random bytes. It may be frozen
// between reading them and writing them down, so copies can have one line more in common than their parent.
func nothingRunsBeforeTheThaw(h *conformance.Host) {
	parent := h.Start(h.Spec())
	parent.Sh(`(while :; do read id </proc/sys/kernel/random/uuid; echo $EPOCHSECONDS $id; done >/log) &
		until test -s /log; do sleep 0.05; done`)
	snapshot := parent.Save()
	taken := time.Now().Unix()
	log := func(g *conformance.Guest) []string {
		text := g.Sh("kill -9 -1; cat /log")
		require.NoError(h, g.Kill(h.Context()))
		return strings.Split(text, "\n")
	}
	logs := [][]string{log(parent)}
	h.Eventually("the snapshot is old", func() bool { return time.Now().Unix() > taken+3 })
	logs = append(logs, log(h.Restore(parent.Spec, snapshot)), log(h.Restore(parent.Spec, snapshot)))

	common := 0
	for common < len(logs[0]) && logs[0][common] == logs[1][common] {
		common++
	}
	seen := map[string]bool{}
	for _, lines := range logs[1:] {
		require.Greater(h, len(lines), common+1)
		for _, line := range lines[common+1:] {
			clock, id, _ := strings.Cut(line, " ")
			seconds, err := strconv.ParseInt(clock, 10, 64)
			require.NoError(h, err)
			require.Greater(h, seconds, taken)
			require.False(h, seen[id], "two copies drew %s", id)
			seen[id] = true
		}
	}
}

// snapshotsUnderTraffic has bytes on their way through the agent's port, both ways, whenever the machine stops.
func snapshotsUnderTraffic(h *conformance.Host) {
	g := h.Start(h.Spec())
	text := strings.Repeat("0123456789abcdef", 64<<10)
	source := guest.File{Path: "/source"}
	require.NoError(h, g.Client.WriteFile(h.Context(), source, strings.NewReader(text)))

	ctx, stop := context.WithCancel(h.Context())
	var traffic sync.WaitGroup
	defer traffic.Wait()
	defer stop()
	traffic.Go(func() {
		for ok := true; ok && ctx.Err() == nil; {
			ok = assert.NoError(h, g.Client.WriteFile(h.Context(), guest.File{Path: "/sink"}, strings.NewReader(text)))
		}
	})
	traffic.Go(func() {
		for ctx.Err() == nil {
			body, _, err := g.Client.ReadFile(h.Context(), source, int64(len(text)))
			if !assert.NoError(h, err) {
				return
			}
			got, err := io.ReadAll(body)
			assert.NoError(h, body.Close())
			assert.True(h, err == nil && string(got) == text, err)
		}
	})
	snapshots := []string{g.Save(), g.Save(), g.Save()}
	stop()
	traffic.Wait()
	for _, snapshot := range snapshots {
		g := h.Restore(g.Spec, snapshot)
		body, _, err := g.Client.ReadFile(h.Context(), source, int64(len(text)))
		require.NoError(h, err)
		got, err := io.ReadAll(body)
		require.True(h, err == nil && string(got) == text, err)
		require.NoError(h, body.Close())
		require.NoError(h, g.Kill(h.Context()))
	}
}

// interruptedSnapshotsLeaveTheGuestRunning covers a caller that gives up, and one that dies.
func interruptedSnapshotsLeaveTheGuestRunning(h *conformance.Host) {
	g := h.Start(h.Spec())
	for limit := 100 * time.Microsecond; ; limit *= 2 {
		dir := h.TempDir()
		ctx, cancel := context.WithTimeout(h.Context(), limit)
		err := g.Snapshot(ctx, dir)
		cancel()
		require.NoError(h, g.Client.WriteFile(h.Context(), guest.File{Path: "/awake"}, strings.NewReader("yes")))
		if err == nil {
			break
		}
		require.ErrorIs(h, err, context.DeadlineExceeded)
		require.NoError(h, os.Remove(dir), "it must be empty")
	}

	require.NoError(h, g.Client.Close())
	require.NoError(h, qemu.AbandonMidSnapshot(h.Context(), g.Sandbox))
	h.Reopen()
	require.Equal(h, "yes", h.Adopt(g.Spec).Sh("cat /awake"))
}

func foreignSnapshotsAreRefused(h *conformance.Host) {
	g := h.Start(h.Spec())
	snapshot := g.Save()
	require.NoError(h, g.Kill(h.Context()))
	_, err := h.Runtime.Restore(h.Context(), h.Spec(h.TempDir()), snapshot)
	require.ErrorContains(h, err, "other layers")

	path := filepath.Join(snapshot, "paddock.json")
	whole := readFile(h, path)
	for cause, change := range map[string]map[string]any{
		"another runtime": {"runtime": nil},
		"format 2":        {"version": 2},
		"of build":        {"build": "other"},
		"1000 kHz":        {"tsc_khz": 1000},
		"memory has":      {"ram_mb": 64},
		"mounts":          {"mounts": []any{map[string]any{"target": "/mnt"}}},
	} {
		var manifest map[string]any
		require.NoError(h, json.Unmarshal([]byte(whole), &manifest))
		maps.Copy(manifest, change)
		data, err := json.Marshal(manifest)
		require.NoError(h, err)
		require.NoError(h, os.WriteFile(path, data, 0o600))
		_, err = h.Runtime.Restore(h.Context(), h.Spec(), snapshot)
		require.ErrorContains(h, err, cause)
	}
	require.NoError(h, os.WriteFile(path, []byte(whole), 0o600))

	// Only QEMU can tell that this is damaged.
	devices := filepath.Join(snapshot, "devices")
	require.NoError(h, os.WriteFile(devices, make([]byte, stat(h, devices).Size()), 0o600))
	_, err = h.Runtime.Restore(h.Context(), h.Spec(), snapshot)
	require.ErrorContains(h, err, "QEMU failed: ")
	ids, err := h.Runtime.List()
	require.NoError(h, err)
	require.Empty(h, ids)
}
