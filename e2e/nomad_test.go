package e2e_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	nomad "github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

// allocation is the first allocation of a job with one task.
type allocation struct {
	c      *cluster
	client *nomad.Client
	id     string
}

func (c *cluster) nomadAPI(t *testing.T) *nomad.Client {
	t.Helper()
	client, err := nomad.NewClient(&nomad.Config{Address: c.NomadAddr, HttpClient: &http.Client{Transport: http.DefaultTransport}})
	require.NoError(t, err)
	return client
}

func (c *cluster) allocationOf(t *testing.T, job string) allocation {
	t.Helper()
	a := allocation{c: c, client: c.nomadAPI(t)}
	eventually(t, func(t *assert.CollectT) {
		list, _, err := a.client.Jobs().Allocations(job, false, nil)
		require.NoError(t, err)
		require.NotEmpty(t, list)
		a.id = list[0].ID
	})
	return a
}

// runTask runs a job whose one task has the given body, and is never restarted.
func (c *cluster) runTask(t *testing.T, kind, body string) allocation {
	t.Helper()
	id := strings.ToLower(strings.ReplaceAll(t.Name(), "/", "-"))
	c.runJob(t, id, fmt.Sprintf(`
job %q {
  type = %q
  group "group" {
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    task "task" {
      driver = "paddock"
      %s
    }
  }
}`, id, kind, body))
	return c.allocationOf(t, id)
}

// bashConfig is a config block for a script that holds no ${ or %{.
func bashConfig(script string) string {
	return fmt.Sprintf("config {\ncommand = \"bash\"\nargs = [\"-c\", %q]\n}\n", script)
}

// runJobFile runs a file of jobs/ as it is.
func (c *cluster) runJobFile(t *testing.T, file, id string, flags ...string) {
	t.Helper()
	t.Cleanup(func() { c.try(t, "nomad", "job", "stop", "-detach", "-purge", id) })
	c.must(t, "nomad", append(append([]string{"job", "run"}, flags...), filepath.Join("..", "jobs", file))...)
}

func (a allocation) task(t require.TestingT) *nomad.TaskState {
	alloc, _, err := a.client.Allocations().Info(a.id, nil)
	require.NoError(t, err)
	require.Len(t, alloc.TaskStates, 1)
	var state *nomad.TaskState
	for _, only := range alloc.TaskStates {
		state = only
	}
	return state
}

func (a allocation) history(t require.TestingT) string {
	var text strings.Builder
	for _, event := range a.task(t).Events {
		fmt.Fprintf(&text, "%s: %s\n", event.Type, event.DisplayMessage)
	}
	return text.String()
}

func (a allocation) await(t *testing.T, state string) *nomad.TaskState {
	t.Helper()
	eventually(t, func(t *assert.CollectT) { require.Equal(t, state, a.task(t).State, a.history(t)) })
	return a.task(t)
}

// exit waits for the task's end, and returns the event that tells of it.
func (a allocation) exit(t *testing.T) *nomad.TaskEvent {
	t.Helper()
	for _, event := range a.await(t, "dead").Events {
		if event.Type == nomad.TaskTerminated {
			return event
		}
	}
	require.FailNow(t, "the task never ran", a.history(t))
	return nil
}

// stdout reads the log through the API, which is cheap enough to repeat.
func (a allocation) stdout(t require.TestingT) string {
	body, err := a.client.Raw().Response("/v1/client/fs/logs/"+a.id+"?task=task&type=stdout&plain=true", nil)
	require.NoError(t, err)
	defer body.Close()
	text, err := io.ReadAll(body)
	require.NoError(t, err)
	return string(text)
}

func (a allocation) awaitOutput(t *testing.T, text string) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) { require.Contains(t, a.stdout(t), text) })
}

func TestNomadShowsTheRuntimesOfANode(t *testing.T) {
	client := shared(t).nomadAPI(t)
	nodes, _, err := client.Nodes().List(nil)
	require.NoError(t, err)
	node, _, err := client.Nodes().Info(nodes[0].ID, nil)
	require.NoError(t, err)
	require.True(t, node.Drivers["paddock"].Healthy)
	require.Equal(t, "true", node.Attributes["driver.paddock.runtime.gvisor"])
	require.NotEmpty(t, node.Attributes["driver.paddock.runtime.gvisor.version"])
	require.NotEmpty(t, node.Attributes["driver.paddock.version"])
}

func TestNomadRunsThePoolJob(t *testing.T) {
	c := shared(t)
	c.runJobFile(t, "pool.nomad.hcl", "py")
	c.awaitIdle(t, "py", 2)
	s := c.lease(t, api.LeaseRequest{Pool: "py"})
	require.Equal(t, "2048\n", s.sh(t, `awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo`), "memory_max is the limit")

	a := c.allocationOf(t, "py")
	eventually(t, func(t *assert.CollectT) { require.Contains(t, a.history(t), "Driver: Offering a slot of pool py") })
	require.Contains(t, c.must(t, "nomad", "alloc", "logs", a.id), "pool py")
	require.Equal(t, "hi\n", c.must(t, "nomad", "alloc", "exec", "-i=false", a.id, "echo", "hi"))
	for _, pid := range descendants(c.Nodes[0].PID()) {
		cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		require.NotContains(t, string(cmdline), "logmon")
	}

	c.must(t, "nomad", "job", "stop", "-detach", "py")
	eventually(t, func(t *assert.CollectT) { require.True(t, s.view(t).Moving()) })
}

func TestNomadRunsTheBatchJob(t *testing.T) {
	c := shared(t)
	c.runJobFile(t, "batch.nomad.hcl", "sandboxed", "-var", `script=x=1; echo "${x} %{y}"; dmesg | head -1; echo err >&2`)
	a := c.allocationOf(t, "sandboxed")
	require.False(t, a.await(t, "dead").Failed, a.history(t))
	require.Regexp(t, `^1 %\{y\}\n.*gVisor`, c.must(t, "nomad", "alloc", "logs", "-stdout", a.id))
	require.Equal(t, "err\n", c.must(t, "nomad", "alloc", "logs", "-stderr", a.id))
}

func TestNomadRunsTheAllocatorJob(t *testing.T) {
	c := shared(t)
	c.runJobFile(t, "allocator.nomad.hcl", "paddock-allocator", "-var", "count=1")
	services, _, err := c.nomadAPI(t).Services().Get("paddock-allocator", nil)
	require.NoError(t, err)
	require.Len(t, services, 1)
	addr := fmt.Sprintf("http://%s:%d", services[0].Address, services[0].Port)
	require.Equal(t, "hi\n", c.must(t, "paddock", "--addr", addr, "run", "--", "echo", "hi"))

	c.must(t, "nomad", "job", "stop", "-detach", "paddock-allocator")
	c.allocationOf(t, "paddock-allocator").await(t, "dead")
}

func TestNomadGetsTheExitOfABatchTask(t *testing.T) {
	c := shared(t)
	for name, want := range map[string]struct {
		body, code, signal, oom string
	}{
		"success": {bashConfig("true"), "0", "0", "false"},
		"failure": {bashConfig("exit 7"), "7", "0", "false"},
		"signal":  {bashConfig("kill -TERM $$"), "143", "15", "false"},
		"missing": {`config { command = "nosuchcmd" }`, "127", "0", "false"},
		"oom":     {bashConfig(`exec python3 -c 'x = [b"x" * 2**20 for _ in range(999)]'`) + "resources { memory = 128 }", "137", "9", "true"},
	} {
		t.Run(name, func(t *testing.T) {
			a := c.runTask(t, "batch", want.body)
			got := a.exit(t).Details
			require.Equal(t, []string{want.code, want.signal, want.oom}, []string{got["exit_code"], got["signal"], got["oom_killed"]})
			require.Equal(t, want.code != "0", a.task(t).Failed)
		})
	}
}

func TestNomadNamesTheFieldOfABadConfig(t *testing.T) {
	c := shared(t)
	for field, body := range map[string]string{
		"comand":   `config { comand = "true" }`,
		"vcpus":    `config { vcpus = 1.5 }`,
		"disk_mb":  `config { disk_mb = -1 }`,
		"runtime":  `config { runtime = "docker" }`,
		"template": `config { template = "absent" }`,
		"pool":     `config { pool = "No Such Name" }`,
		"allow":    "config {\negress { allow = [\"a b\"] }\n}",
		"memory":   bashConfig("true") + "resources { memory = 10 }",
	} {
		t.Run(field, func(t *testing.T) {
			a := c.runTask(t, "batch", body)
			require.True(t, a.await(t, "dead").Failed)
			require.Contains(t, a.history(t), field)
		})
	}
}

func TestNomadFailsASecondClaimantOfAPool(t *testing.T) {
	c := shared(t)
	a := c.runTask(t, "service", `config { pool = "default" }`)
	require.True(t, a.await(t, "dead").Failed)
	require.Contains(t, a.history(t), `job "default"`)
	c.awaitIdle(t, "default", sharedSlots)
}

func TestNomadGivesAJobItsOwnSecretsOnly(t *testing.T) {
	c := shared(t)
	a := c.runTask(t, "service", "vault {}\n"+bashConfig("env; ls /secrets; echo up; sleep 999"))
	a.awaitOutput(t, "up\n")
	token, err := os.ReadFile(filepath.Join(c.Nodes[0].DataDir, "alloc", a.id, "task", "private", "vault_token"))
	require.NoError(t, err)
	require.NotContains(t, a.stdout(t), string(token))
	require.NotContains(t, a.stdout(t), "vault_token")

	job := strings.ToLower(t.Name())
	for path, readable := range map[string]bool{"default/" + job: true, "default/other": false, "other/" + job: false} {
		c.must(t, "vault", "kv", "put", "secret/"+path+"/key", "value=1")
		read := c.command(t, "vault", "read", "secret/data/"+path+"/key")
		read.Env = append(read.Env, "VAULT_TOKEN="+string(token))
		require.Equal(t, readable, finish(t, read).Code == 0, path)
	}
}

func TestNomadOperatesAServiceTask(t *testing.T) {
	c := shared(t)
	a := c.runTask(t, "service", "kill_timeout = \"1m\"\n"+bashConfig(`
		trap 'echo got USR1' USR1
		trap 'echo got TERM; exit 3' TERM
		echo mine > /tmp/file
		echo up
		while :; do sleep 0.1; done`))
	a.awaitOutput(t, "up\n")
	a.await(t, "running")

	t.Run("events", func(t *testing.T) {
		eventually(t, func(t *assert.CollectT) { require.Contains(t, a.history(t), "Driver: Started a gvisor sandbox") })
	})

	t.Run("exec", func(t *testing.T) {
		input := strings.Repeat("\xff\x00line\n", 100_000)
		cmd := c.command(t, "nomad", "alloc", "exec", "-e", "none", a.id, "sh", "-c", "cat; cat /tmp/file >&2; test -t 1 || exit 5")
		cmd.Stdin = strings.NewReader(input)
		out := finish(t, cmd)
		require.Equal(t, 5, out.Code, out.Stderr)
		require.Equal(t, "mine\n", out.Stderr)
		require.True(t, input == out.Stdout, "sent %d bytes and got %d others", len(input), len(out.Stdout))
	})

	t.Run("exec with a terminal", func(t *testing.T) {
		cmd := c.command(t, "nomad", "alloc", "exec", a.id, "sh", "-c", `
			await() { until [ "$(stty size)" = "$1" ]; do sleep 0.1; done; echo "size $1"; }
			await '31 91'; await '32 92'; read word; echo "read $word" >&2; exit 6`)
		terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 31, Cols: 91})
		require.NoError(t, err)
		defer terminal.Close()
		var screen []byte
		see := func(text string) {
			for buf := make([]byte, 4096); !strings.Contains(string(screen), text); {
				n, err := terminal.Read(buf)
				require.NoError(t, err, "no %q in %q", text, screen)
				screen = append(screen, buf[:n]...)
			}
		}
		see("size 31 91")
		require.NoError(t, pty.Setsize(terminal, &pty.Winsize{Rows: 32, Cols: 92}))
		see("size 32 92")
		_, err = terminal.WriteString("this\r")
		require.NoError(t, err)
		see("read this")
		require.Error(t, cmd.Wait())
		require.Equal(t, 6, cmd.ProcessState.ExitCode())
	})

	t.Run("stats", func(t *testing.T) {
		eventually(t, func(t *assert.CollectT) {
			stats, err := a.client.Allocations().Stats(&nomad.Allocation{ID: a.id}, nil)
			require.NoError(t, err)
			require.Positive(t, stats.ResourceUsage.CpuStats.Percent)
			require.Positive(t, stats.ResourceUsage.MemoryStats.Usage)
		})
	})

	t.Run("signal", func(t *testing.T) {
		c.must(t, "nomad", "alloc", "signal", "-s", "SIGUSR1", a.id)
		a.awaitOutput(t, "got USR1\n")
	})

	t.Run("stop", func(t *testing.T) {
		c.must(t, "nomad", "job", "stop", "-detach", "testnomadoperatesaservicetask")
		require.Equal(t, "3", a.exit(t).Details["exit_code"])
		require.Contains(t, a.stdout(t), "got TERM\n")
	})
}

func TestNomadKillsATaskThatWillNotStop(t *testing.T) {
	c := shared(t)
	a := c.runTask(t, "service", "kill_timeout = \"1s\"\n"+bashConfig("trap '' TERM; echo up; sleep 999"))
	a.awaitOutput(t, "up\n")
	c.must(t, "nomad", "job", "stop", "-detach", strings.ToLower(t.Name()))
	require.Equal(t, "137", a.exit(t).Details["exit_code"])
}

func TestNomadRecoversATaskWithItsLogs(t *testing.T) {
	c := shared(t)
	node := c.Nodes[0]
	a := c.runTask(t, "batch", bashConfig(`
		until [ -e /local/stop ]; do echo $((++n)); sleep 0.01; done
		echo "last $n"; exit 9`))
	a.await(t, "running")
	// Exec goes through the agent and the plugin, so it shows that both know the task again.
	awaitRecovery := func() {
		eventually(t, func(t *assert.CollectT) {
			alloc, _, err := a.client.Allocations().Info(a.id, nil)
			require.NoError(t, err)
			code, err := a.client.Allocations().Exec(context.Background(), alloc, "task", false, []string{"true"},
				strings.NewReader(""), io.Discard, io.Discard, nil, nil)
			require.NoError(t, err)
			require.Zero(t, code)
		})
		before := len(a.stdout(t))
		eventually(t, func(t *assert.CollectT) { require.Greater(t, len(a.stdout(t)), before) })
	}
	awaitRecovery()

	require.NoError(t, syscall.Kill(pluginPID(t, c), syscall.SIGKILL))
	awaitRecovery()

	plugin := pluginPID(t, c)
	require.NoError(t, node.Restart(t.Context(), syscall.SIGKILL))
	awaitRecovery()
	require.Equal(t, plugin, pluginPID(t, c), "the plugin outlives a killed agent")

	require.NoError(t, node.Restart(t.Context(), syscall.SIGTERM))
	awaitRecovery()

	// The task ends while neither runs.
	plugin = pluginPID(t, c)
	require.NoError(t, node.Kill(syscall.SIGKILL))
	require.NoError(t, syscall.Kill(plugin, syscall.SIGKILL))
	require.NoError(t, os.WriteFile(filepath.Join(node.DataDir, "alloc", a.id, "task", "local", "stop"), nil, 0o644))
	require.NoError(t, node.Start(t.Context()))
	require.Equal(t, "9", a.exit(t).Details["exit_code"], a.history(t))

	lines := strings.Split(strings.TrimSuffix(a.stdout(t), "\n"), "\n")
	count := len(lines) - 1
	for i, line := range lines[:count] {
		require.Equal(t, strconv.Itoa(i+1), line)
	}
	require.Equal(t, fmt.Sprint("last ", count), lines[count])
	c.awaitIdle(t, "default", sharedSlots)
}
