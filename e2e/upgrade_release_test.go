//go:build upgrade

package e2e_test

import (
	"archive/tar"
	"context"
	"debug/buildinfo"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// release is an earlier release, from which an upgrade must lose nothing.
type release struct {
	commit string
	// stopsSentries says that its driver puts a sandbox to sleep with SIGSTOP.
	stopsSentries bool
}

// releases gets a row for each release, and loses none.
var releases = []release{
	{commit: "827efa938ae4617a3c877cfbb7e7a7a7eb2b5f92", stopsSentries: true},
}

const (
	upgradePool = "upgrade"
	// upgradeSlots has room for the three leases that run through the upgrade, and for two more.
	upgradeSlots = 5
	// upgradeJob takes the pool's name, its size, the host that it may reach, and that host's address.
	upgradeJob = `job %[1]q {
  group "slots" {
    count = %[2]d
    update {
      max_parallel = 0
    }
    task "sandbox" {
      driver = "paddock"
      config {
        pool     = %[1]q
        template = "base"
        egress {
          allow   = [%[3]q]
          resolve = [%[4]q]
        }
      }
      resources {
        cpu        = 100
        memory     = 256
        memory_max = 1024
      }
    }
  }
}`
)

func TestUpgradeFromEachRelease(t *testing.T) {
	for _, r := range releases {
		t.Run(r.commit[:7], func(t *testing.T) {
			u := startRelease(t, r)
			kept := u.store(t)
			u.upgrade(t, kept)
			u.checkRunning(t, kept)
			u.checkStored(t, kept)
			u.stop(t, kept)

			// As after a reboot, no sandbox is left. Only the snapshot keeps the node's copies of the release's programs.
			u.dev = startDevFrom(t, u.Bin, u.dev.dir, "--slots", "1")
			u.connect(t)
			t.Run("the snapshot restores after a restart of the cluster", func(t *testing.T) {
				u.requireWhole(t, u.lease(t, api.LeaseRequest{Snapshot: kept.snapshot.ID}), kept.saved)
			})
		})
	}
}

// upgradeCluster is a release's own `paddock dev`, so that no code of this checkout writes what the release stores.
// Of cluster, only API and Bin are set.
type upgradeCluster struct {
	cluster
	release  release
	dev      *dev
	upstream *upstream
	// footprints has one from before the upgrade and one from after it, since a sandbox that outlives
	// its driver no longer descends from the cluster.
	footprints []footprint
}

// marked is a lease with its name in the file /name.
type marked struct {
	sandbox
	name string
	// counter is the pid of its background process, if it has one.
	counter string
}

// releaseState is what the release leaves to this build.
type releaseState struct {
	// busy stays awake, idle sleeps with no process in it, and standby sleeps with one.
	busy, idle, standby marked
	// saved is the lease that snapshot was taken of. It has ended, and trajectory is all of its records.
	saved, paused marked
	snapshot      api.Snapshot
	trajectory    []api.Record
	template      api.Template
}

func startRelease(t *testing.T, r release) *upgradeCluster {
	t.Setenv("PADDOCK_RUNSC", "") // Each build is to run the gVisor that it comes with.
	built, err := toolchaintest.BuildCommit(t.Context(), toolchain.FromEnv(), ".", r.commit)
	require.NoError(t, err)
	u := &upgradeCluster{cluster: cluster{Bin: t.TempDir()}, release: r, upstream: newUpstream(t)}
	u.installAll(t, built)

	// The release gets its own base root and runsc. The latter builds only with the release's Go.
	paddock := filepath.Join(u.Bin, "paddock")
	info, err := buildinfo.ReadFile(paddock)
	require.NoError(t, err)
	setup := exec.CommandContext(t.Context(), paddock, "setup")
	setup.Env = append(os.Environ(), "GOTOOLCHAIN="+info.GoVersion)
	out := finish(t, setup)
	require.Zero(t, out.Code, out.Stderr)

	dir := filepath.Join(t.TempDir(), "cluster")
	t.Cleanup(func() {
		// After a failure, the release may be unable to remove the sandboxes of this build.
		node := filepath.Join(dir, "run/nodes/node-1")
		assert.NoError(t, devcluster.SweepNode(context.Background(), filepath.Join(node, "nomad"), filepath.Join(node, "driver")))
		if t.Failed() {
			for _, name := range []string{"allocator", "node-1"} {
				t.Log((&devcluster.Process{LogPath: filepath.Join(dir, "logs", name+".log")}).Tail())
			}
		}
	})
	u.dev = startDevFrom(t, u.Bin, dir, "--slots", "1")
	u.connect(t)
	return u
}

// installAll installs those of Paddock's programs that source has.
func (u *upgradeCluster) installAll(t *testing.T, source string) {
	t.Helper()
	programs, err := filepath.Glob(filepath.Join(source, "*paddock*"))
	require.NoError(t, err)
	for _, program := range programs {
		installFrom(t, source, u.Bin, filepath.Base(program), "")
	}
}

// connect waits for the cluster, and gives it a pool that may reach the upstream by name.
func (u *upgradeCluster) connect(t *testing.T) {
	t.Helper()
	u.dev.await(t, "Paddock is ready")
	addr, token, _ := strings.Cut(u.dev.sh(t, `printf '%s %s' "$PADDOCK_ADDR" "$PADDOCK_TOKEN"`), " ")
	var err error
	u.API, err = api.NewClient(api.Config{Addr: addr, Token: token})
	require.NoError(t, err)
	job := fmt.Sprintf(upgradeJob, upgradePool, upgradeSlots, u.upstream.Plain, "plain.test=127.0.0.1")
	u.dev.sh(t, "nomad job run -detach - <<'END'\n"+job+"\nEND")
	u.awaitIdle(t, upgradePool, upgradeSlots)
}

// mark takes a lease that lasts until it is released, and writes its name into it.
func (u *upgradeCluster) mark(t *testing.T, name string, req api.LeaseRequest) marked {
	t.Helper()
	req.Pool, req.TTLSeconds = upgradePool, new(3600.0)
	lease, err := u.API.CreateLease(t.Context(), req)
	require.NoError(t, err)
	m := marked{sandbox: sandbox{Lease: lease, API: u.API}, name: name}
	m.write(t, "/name", name)
	m.sh(t, "rm /etc/debian_version")
	return m
}

// markCounting is mark, with a background process.
func (u *upgradeCluster) markCounting(t *testing.T, name string, req api.LeaseRequest) marked {
	t.Helper()
	m := u.mark(t, name, req)
	m.sh(t, counter)
	m.counter = m.counts(t)
	return m
}

// store has the release write one of everything, and leaves three leases running.
func (u *upgradeCluster) store(t *testing.T) (kept releaseState) {
	ctx := t.Context()
	var err error
	kept.template, err = u.API.BuildTemplate(ctx, api.TemplateRequest{
		Name: "web", From: "base", WorkDir: "/srv", Setup: []string{"echo built >index.html"},
		Start: "exec python3 -m http.server --bind 127.0.0.1 8123", Ready: "curl -sf localhost:8123",
	}, io.Discard)
	require.NoError(t, err)
	t.Run("the release leases its template", u.checkTemplate)

	kept.saved = u.markCounting(t, "saved", api.LeaseRequest{})
	kept.snapshot, err = u.API.CreateSnapshot(ctx, kept.saved.ID, api.SnapshotRequest{Name: "kept"})
	require.NoError(t, err)
	require.NoError(t, u.API.Release(ctx, kept.saved.ID))
	require.NoError(t, u.API.Annotate(ctx, kept.saved.ID, api.Annotation{Reward: new(0.5)}))
	eventually(t, func(collect *assert.CollectT) {
		var kinds string
		kept.trajectory, kinds = u.trajectory(t, kept.saved.ID)
		assert.Subset(collect, strings.Fields(kinds), []string{"start", "write", "command", "result", "state", "annotation"})
	})

	kept.paused = u.markCounting(t, "paused", mounting("kept", false))
	kept.paused.sh(t, "echo volume >/data/x")
	kept.paused.pause(t)

	kept.busy = u.markCounting(t, "busy", api.LeaseRequest{})
	kept.idle = u.mark(t, "idle", api.LeaseRequest{})
	kept.standby = u.markCounting(t, "standby", api.LeaseRequest{StandbyAfterSeconds: new(1.0)})
	return kept
}

// processes returns those of the cluster's processes whose command line has text in it.
func (u *upgradeCluster) processes(text string) []int {
	return slices.DeleteFunc(descendants(u.dev.cmd.Process.Pid), func(pid int) bool { return !strings.Contains(procText(pid, "cmdline"), text) })
}

// restart ends a part of the cluster as systemd would, and returns once `paddock dev` has started it again.
func (u *upgradeCluster) restart(t *testing.T, commandLine string) {
	t.Helper()
	before := u.processes(commandLine)
	require.Len(t, before, 1)
	require.NoError(t, syscall.Kill(before[0], syscall.SIGTERM))
	eventually(t, func(t *assert.CollectT) {
		now := u.processes(commandLine)
		require.Len(t, now, 1)
		require.NotEqual(t, before, now)
	})
}

// runscSetting is the line with which `paddock dev` of a release before paddock-sentry named its runsc.
// The configuration that provision.sh writes has none.
var runscSetting = regexp.MustCompile(`(?m)^\s*runsc\s*=.*\n`)

// upgrade follows docs/operations/maintenance.md: the programs are replaced,
// and then the allocator and the node restart in turn.
func (u *upgradeCluster) upgrade(t *testing.T, kept releaseState) {
	u.installAll(t, binaries(t))
	u.restart(t, "\x00allocator\x00")
	eventually(t, func(t *assert.CollectT) { require.Equal(t, upgradeSlots, u.pool(t, upgradePool).Slots) })
	// This opens no connection, since the node's restart would count one that had just closed as cut.
	require.Equal(t, kept.busy.counter, kept.busy.counts(t), "this build's allocator reaches the release's driver")

	eventually(t, func(t *assert.CollectT) {
		require.True(t, kept.standby.view(t).Standby)
		if u.release.stopsSentries {
			awake := slices.DeleteFunc(u.processes("runsc-sandbox\x00"), func(pid int) bool { return procStatus(pid, "State") == "T" })
			require.Len(t, awake, 1, "only the busy lease is awake")
		}
	})
	u.footprints = append(u.footprints, u.dev.footprint())

	configFile := filepath.Join(u.dev.dir, "run/node-1.hcl")
	config, err := os.ReadFile(configFile)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(configFile, runscSetting.ReplaceAll(config, nil), 0o600))
	u.restart(t, configFile)
	eventually(t, func(t *assert.CollectT) {
		_, err := u.API.Exec(context.Background(), kept.busy.ID, script("true"))
		require.NoError(t, err)
	})
}

// requireWhole checks that s has the files and the process of origin, and that names resolve in it.
func (u *upgradeCluster) requireWhole(t *testing.T, s sandbox, origin marked) {
	t.Helper()
	require.Equal(t, origin.name, s.read(t, "/name"))
	s.sh(t, "test ! -e /etc/debian_version")
	if origin.counter != "" {
		require.Equal(t, origin.counter, s.counts(t))
	}
	u.requireNames(t, s)
}

func (u *upgradeCluster) requireNames(t *testing.T, s sandbox) {
	t.Helper()
	// A proxy would resolve the name in the sandbox's place.
	require.Equal(t, "got []", s.sh(t, "getent hosts plain.test >/dev/null && curl -sS --noproxy '*' "+u.upstream.Plain))
}

// diff returns the content of each entry of the lease's diff, by its absolute path.
func (s sandbox) diff(t *testing.T) map[string]string {
	t.Helper()
	body, err := s.API.Diff(t.Context(), s.ID)
	require.NoError(t, err)
	defer body.Close()
	files, layer := map[string]string{}, tar.NewReader(body)
	for {
		header, err := layer.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		require.NoError(t, err)
		content, err := io.ReadAll(layer)
		require.NoError(t, err)
		files[path.Join("/", header.Name)] = string(content)
	}
}

func (u *upgradeCluster) checkRunning(t *testing.T, kept releaseState) {
	for _, m := range []marked{kept.busy, kept.idle, kept.standby} {
		t.Run("the "+m.name+" lease goes on", func(t *testing.T) {
			u.requireWhole(t, m.sandbox, m)
			changed := m.diff(t)
			require.Equal(t, m.name, changed["/name"])
			require.Contains(t, changed, "/etc/.wh.debian_version")

			snapshot := m.snapshot(t, api.SnapshotRequest{})
			require.Equal(t, kept.snapshot.Needs, snapshot.Needs, "a sandbox stays on the build that it began on")
			u.requireWhole(t, u.lease(t, api.LeaseRequest{Snapshot: snapshot.ID}), m)
			u.requireWhole(t, m.fork(t, 1)[0], m)
			u.requireWhole(t, m.sandbox, m)
			require.Empty(t, m.view(t).Disturbed)

			m.reset(t)
			m.sh(t, "test ! -e /name -a -e /etc/debian_version")
			u.requireNames(t, m.sandbox)
			// The node has two builds, so the one that is not the release's is the one that runs paddock-sentry.
			require.NotEqual(t, snapshot.Needs.Build, m.snapshot(t, api.SnapshotRequest{}).Needs.Build)
			require.NotEmpty(t, u.processes("paddock-sentry\x00"))
		})
	}
}

func (u *upgradeCluster) checkTemplate(t *testing.T) {
	s := u.lease(t, api.LeaseRequest{Pool: upgradePool, Template: "web"})
	require.Equal(t, "built\n", s.sh(t, "curl -sS localhost:8123"))
	u.requireNames(t, s)
}

func (u *upgradeCluster) checkStored(t *testing.T, kept releaseState) {
	t.Run("the template leases", func(t *testing.T) {
		template, err := u.API.Template(t.Context(), kept.template.Name)
		require.NoError(t, err)
		require.Equal(t, kept.template, template)
		u.checkTemplate(t)
	})
	t.Run("the snapshot restores", func(t *testing.T) {
		snapshot, err := u.API.Snapshot(t.Context(), kept.snapshot.Name)
		require.NoError(t, err)
		require.Equal(t, kept.snapshot, snapshot)
		u.requireWhole(t, u.lease(t, api.LeaseRequest{Snapshot: snapshot.ID}), kept.saved)
	})
	t.Run("the paused lease resumes with its volume", func(t *testing.T) {
		kept.paused.resume(t)
		u.requireWhole(t, kept.paused.sandbox, kept.paused)
		kept.paused.sh(t, "echo more >>/data/x")
		require.NoError(t, u.API.Release(t.Context(), kept.paused.ID))
		req := mounting("kept", true)
		req.Pool = upgradePool
		require.Equal(t, "volume\nmore\n", u.lease(t, req).read(t, "/data/x"))
	})
	t.Run("the trajectories read back", func(t *testing.T) {
		records, _ := u.trajectory(t, kept.saved.ID)
		require.Equal(t, kept.trajectory, records)
		_, kinds := u.trajectory(t, kept.idle.ID)
		require.Regexp(t, "^start write command result .*fork .*reset", kinds, "one trajectory spans the upgrade")
	})
}

// stop has the driver remove the sandboxes of both builds, before the cluster's own sweep could hide a leak.
func (u *upgradeCluster) stop(t *testing.T, kept releaseState) {
	u.footprints = append(u.footprints, u.dev.footprint())
	for _, m := range []marked{kept.busy, kept.idle, kept.standby} {
		require.NoError(t, u.API.Release(t.Context(), m.ID))
	}
	u.dev.sh(t, "nomad job stop -detach "+upgradePool+"; nomad job stop -detach "+devcluster.PoolJob)
	stateDir := filepath.Join(u.dev.dir, "run/nodes/node-1/driver")
	eventually(t, func(t *assert.CollectT) {
		for _, pid := range allProcesses() {
			require.NotContains(t, procText(pid, "cmdline"), stateDir)
		}
		mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(stateDir))
		require.NoError(t, err)
		require.Empty(t, mounts)
	})
	require.Zero(t, u.dev.stop(syscall.SIGTERM))
	for _, f := range u.footprints {
		f.requireGone(t)
	}
}
