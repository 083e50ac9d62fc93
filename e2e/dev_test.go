package e2e_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress/authority"
)

// dev is `paddock dev` as a user runs it.
type dev struct {
	dir    string
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// startDev names dir by a relative path, in an environment that is meant for some other cluster.
func startDev(t *testing.T, dir string, flags ...string) *dev {
	t.Helper()
	return startDevFrom(t, binaries(t), dir, flags...)
}

// startDevFrom is startDev with the programs in bin.
func startDevFrom(t *testing.T, bin, dir string, flags ...string) *dev {
	t.Helper()
	d := &dev{dir: dir, log: filepath.Join(t.TempDir(), "log"), exited: make(chan struct{})}
	log, err := os.Create(d.log)
	require.NoError(t, err)
	defer log.Close()
	d.cmd = exec.Command(filepath.Join(bin, "paddock"), append([]string{"dev", "--dir", filepath.Base(dir)}, flags...)...)
	d.cmd.Dir, d.cmd.Stdout, d.cmd.Stderr = filepath.Dir(dir), log, log
	d.cmd.Env = append(os.Environ(), "CONSUL_HTTP_SSL=true", "CONSUL_CACERT=/absent", "NOMAD_NAMESPACE=absent", "VAULT_NAMESPACE=absent")
	require.NoError(t, d.cmd.Start())
	go func() {
		defer close(d.exited)
		d.cmd.Wait()
	}()
	t.Cleanup(func() {
		d.stop(syscall.SIGTERM)
		if t.Failed() {
			t.Log(d.output())
		}
	})
	return d
}

func (d *dev) output() string {
	text, _ := os.ReadFile(d.log)
	return string(text)
}

// await waits for text in the output, and fails if the process ends without it.
func (d *dev) await(t *testing.T, text string) *dev {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		select {
		case <-d.exited:
		default:
			require.Contains(t, d.output(), text)
		}
	})
	require.Contains(t, d.output(), text)
	return d
}

func (d *dev) stop(signal os.Signal) (exitCode int) {
	d.cmd.Process.Signal(signal)
	<-d.exited
	return d.cmd.ProcessState.ExitCode()
}

// sh runs a script that has to succeed, in a shell that has read the env file.
func (d *dev) sh(t *testing.T, script string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	out := finish(t, exec.CommandContext(ctx, "sh", "-ec", `. "$0"; `+script, filepath.Join(d.dir, "env")))
	require.Zero(t, out.Code, "%s:\n%s%s", script, out.Stdout, out.Stderr)
	return out.Stdout
}

func allProcesses() []int {
	var pids []int
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// descendants includes root itself.
func descendants(root int) []int {
	children := map[string][]int{}
	for _, pid := range allProcesses() {
		parent := procStatus(pid, "PPid")
		children[parent] = append(children[parent], pid)
	}
	found := []int{root}
	for i := 0; i < len(found); i++ {
		found = append(found, children[strconv.Itoa(found[i])]...)
	}
	return found
}

func procText(pid int, file string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	return string(text)
}

// footprint is what a cluster has on the host, apart from what other clusters have there.
type footprint struct {
	dir     string
	pids    []int
	cgroups []string
}

func (d *dev) footprint() footprint {
	f := footprint{dir: d.dir, pids: descendants(d.cmd.Process.Pid)}
	ours := procText(os.Getpid(), "cgroup")
	for _, pid := range f.pids {
		for line := range strings.Lines(procText(pid, "cgroup")) {
			path := strings.SplitN(strings.TrimSpace(line), ":", 3)[2]
			// Nomad's parents stay for as long as any cluster runs.
			if !strings.Contains(ours, line) && !slices.Contains([]string{"/", "/nomad", "/nomad/share"}, path) {
				f.cgroups = append(f.cgroups, path)
			}
		}
	}
	return f
}

func (f footprint) requireProcessesAndCgroupsGone(t *testing.T) {
	t.Helper()
	for _, pid := range f.pids {
		require.Contains(t, []string{"", "Z"}, procStatus(pid, "State"), procText(pid, "cmdline"))
	}
	for _, path := range f.cgroups {
		left, _ := filepath.Glob("/sys/fs/cgroup/*" + path)
		require.Empty(t, left)
		require.NoDirExists(t, "/sys/fs/cgroup"+path)
	}
}

func (f footprint) requireGone(t *testing.T) {
	t.Helper()
	f.requireProcessesAndCgroupsGone(t)
	for _, pid := range allProcesses() {
		require.NotContains(t, procText(pid, "cmdline"), f.dir)
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(f.dir))
	require.NoError(t, err)
	require.Empty(t, mounts)
	require.NoFileExists(t, filepath.Join(f.dir, "env"))
}

// listeners returns the local address, in the kernel's notation, of each port that the processes serve.
func (f footprint) listeners() []string {
	var sockets, addresses []string
	for _, pid := range f.pids {
		fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, fd := range fds {
			target, _ := os.Readlink(fd)
			sockets = append(sockets, target)
		}
	}
	for table, serving := range map[string]string{"tcp": "0A", "tcp6": "0A", "udp": "07", "udp6": "07"} {
		for line := range strings.Lines(procText(os.Getpid(), "net/"+table)) {
			if row := strings.Fields(line); row[3] == serving && slices.Contains(sockets, "socket:["+row[9]+"]") {
				addresses = append(addresses, row[1])
			}
		}
	}
	return addresses
}

const hostJob = `
job "host" {
  group "group" {
    task "task" {
      driver = "raw_exec"
      config {
        command = "sh"
        args    = ["-c", "env -i setsid sleep 999 & exec sleep 999"]
      }
    }
    update {
      min_healthy_time = "100ms"
    }
  }
}`

func TestDevLivesAndDiesCleanly(t *testing.T) {
	dir := filepath.Join(t.TempDir(), `it's a "dir", ${x} %{y} `+strings.Repeat("long", 30))
	const ready = "Paddock is ready"
	// occupy gives the cluster a lease with a process in it, and a job outside any sandbox.
	occupy := func(d *dev) {
		d.sh(t, `paddock lease exec "$(paddock lease create)" -- sh -c 'sleep 999 >/dev/null &'`)
		d.sh(t, "nomad job run - <<'END'"+hostJob+"\nEND")
	}

	first := startDev(t, dir, "--slots", "2", "--nodes", "2").await(t, ready)
	info, err := os.Stat(filepath.Join(dir, "env"))
	require.NoError(t, err)
	require.EqualValues(t, 0o600, info.Mode())
	require.Equal(t, "hi\n", first.sh(t, "paddock run -- echo hi"))
	require.ElementsMatch(t, []string{"node-1", "node-2"},
		strings.Fields(first.sh(t, `nomad job allocs -t '{{range .}}{{.NodeName}} {{end}}' default`)))
	first.sh(t, "consul kv put kept yes; vault status; command -v paddock-sentry")
	token := first.sh(t, "echo $PADDOCK_TOKEN")

	require.Equal(t, 1, startDev(t, dir).await(t, "another cluster is running").stop(syscall.Signal(0)))

	occupy(first)
	live := strings.TrimSpace(first.sh(t, `id=$(paddock lease create); paddock lease exec $id -- true; echo $id`))
	before := first.footprint()
	require.NotEmpty(t, before.cgroups)
	require.NotEmpty(t, before.listeners())
	for _, address := range before.listeners() {
		require.Regexp(t, "^0100007F:", address, "not 127.0.0.1")
	}
	first.stop(syscall.SIGKILL)

	second := startDev(t, dir, "--slots", "1", "--nodes", "2").await(t, ready)
	before.requireProcessesAndCgroupsGone(t)
	require.NotContains(t, second.output(), "Importing")
	require.Equal(t, token, second.sh(t, "echo $PADDOCK_TOKEN"))
	require.Equal(t, "yes\n", second.sh(t, "consul kv get kept"))
	second.sh(t, "for try in $(seq 300); do paddock lease trajectory "+live+" | grep start && exit; sleep 0.2; done; exit 1")

	for _, pid := range descendants(second.cmd.Process.Pid) {
		if strings.Contains(procText(pid, "cmdline"), "\x00allocator\x00") {
			require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		}
	}
	second.await(t, "allocator died (signal: killed)\nThe end of "+filepath.Join(dir, "logs", "allocator.log"))
	require.Equal(t, "again\n", second.sh(t, "until paddock pool list >/dev/null 2>&1; do sleep 0.2; done; paddock run -- echo again"))

	occupy(second)
	before = second.footprint()
	require.Zero(t, second.stop(syscall.SIGINT))
	before.requireGone(t)
}

func TestDevStopsInMidStart(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cluster")
	for _, step := range []string{"Importing", "Warming"} {
		d := startDev(t, dir).await(t, step)
		before := d.footprint()
		d.stop(syscall.SIGTERM)
		before.requireGone(t)
	}
}

func TestDevNeedsRoot(t *testing.T) {
	// Another user may not be able to reach the program by its path.
	program, err := os.Open(filepath.Join(binaries(t), "paddock"))
	require.NoError(t, err)
	defer program.Close()
	cmd := exec.CommandContext(t.Context(), "/proc/self/fd/3", "dev", "--dir", t.TempDir())
	cmd.ExtraFiles = []*os.File{program}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	out := finish(t, cmd)
	require.Equal(t, 1, out.Code)
	require.Contains(t, out.Stderr, "needs root")
}

func TestEgressCAGivesNodesOneRoot(t *testing.T) {
	dir := t.TempDir()
	paddock := func(args ...string) output {
		return finish(t, exec.CommandContext(t.Context(), filepath.Join(binaries(t), "paddock"), args...))
	}
	var roots []string
	for _, name := range []string{"a.example.com", "b"} {
		out := paddock("egress-ca", dir, name)
		require.Zero(t, out.Code, out.Stderr)
		own := filepath.Join(dir, "nodes", name)
		ca, err := authority.Load(authority.Files{CertFile: own + "/egress.pem", KeyFile: own + "/egress-key.pem"})
		require.NoError(t, err)
		roots = append(roots, string(ca.Root()))
	}
	require.Equal(t, roots[0], roots[1])
	require.Contains(t, paddock("egress-ca", dir, "../c").Stderr, "must be named like a host")
}
