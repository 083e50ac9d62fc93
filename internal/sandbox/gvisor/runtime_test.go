package gvisor_test

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
)

const makerEnv = "PADDOCK_TEST_MAKER"

type order struct {
	Config gvisor.Config
	Specs  []sandbox.Spec
}

// TestMain doubles as another process that makes sandboxes, and then lives until its stdin closes.
func TestMain(m *testing.M) {
	text := os.Getenv(makerEnv)
	if text == "" {
		os.Exit(m.Run())
	}
	var o order
	err := json.Unmarshal([]byte(text), &o)
	r, newErr := gvisor.New(o.Config)
	err = errors.Join(err, newErr)
	for _, spec := range o.Specs {
		if err == nil {
			_, err = r.Boot(context.Background(), spec)
		}
	}
	fmt.Println(err)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func startMaker(t *testing.T, h *conformance.Host, specs ...sandbox.Spec) *exec.Cmd {
	text, err := json.Marshal(order{config(t, h.Dir), specs})
	require.NoError(h, err)
	cmd := exec.CommandContext(h.Context(), os.Args[0])
	cmd.Env = []string{makerEnv + "=" + string(text)}
	cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	// Wait returns only if no sandbox has inherited this pipe.
	cmd.Stderr = new(bytes.Buffer)
	_, err = cmd.StdinPipe()
	require.NoError(h, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(h, err)
	require.NoError(h, cmd.Start())
	h.Cleanup(func() { _ = cmd.Wait() })
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(h, err)
	require.Equal(h, "<nil>\n", line)
	h.Reopen()
	return cmd
}

func TestSandboxesOfAnotherProcess(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	// The orphans must come to us, and not to a slow init.
	require.NoError(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	specs := []sandbox.Spec{h.Spec(), h.Spec(), h.Spec(), h.Spec()}
	maker := startMaker(t, h, specs...)

	g := h.Adopt(specs[0])
	provoke(h, g, "kill -9 1")
	h.RequireDeath(g, sandbox.CauseGuest)

	g = h.Adopt(specs[1])
	require.NoError(t, unix.Kill(sentryOf(h, g.Spec.ID), unix.SIGKILL))
	h.RequireDeath(g, sandbox.CauseCrash)

	g = h.Adopt(specs[2])
	require.NoError(t, g.Kill(h.Context()))
	h.RequireDeath(g, sandbox.CauseKilled)

	require.NoError(t, unix.Kill(-maker.Process.Pid, unix.SIGKILL))
	require.Error(t, maker.Wait())
	require.Equal(t, "alive", h.Adopt(specs[3]).Sh("echo alive"))
}

func TestPurgeRemovesWholeAndHalfMadeSandboxes(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		asleep, torn := h.Boot(h.Spec()), h.Boot(h.Spec())
		require.NoError(t, asleep.Sleep(true))
		require.NoError(t, os.Truncate(file(h, torn.Spec.ID, "record.json"), 10))
		bare := h.Spec().ID
		require.NoError(t, os.Mkdir(file(h, bare, ""), 0o700))
		h.Reopen()
		for _, id := range []string{torn.Spec.ID, bare} {
			s, err := h.Runtime.Adopt(h.Context(), id)
			require.NoError(t, err)
			h.RequireDeath(s, sandbox.CauseCrash)
		}

		require.NoError(t, h.Runtime.Close())
		require.NoError(t, gvisor.Purge(h.Context(), gvisor.Config{Dir: h.Dir}))
		ids, err := h.Runtime.List()
		require.NoError(t, err)
		require.Empty(t, ids)
		require.NoError(t, gvisor.Purge(h.Context(), gvisor.Config{Dir: filepath.Join(h.Dir, "missing")}))
	})
}

// This test is not parallel, since it looks at all the children of the process.
func TestFailedStartsReapOnlyTheirOwn(t *testing.T) {
	failStarts(t, conformance.NewHost(t, open))
	failStarts(t, conformance.NewHost(t, openRunsc))
}

func failStarts(t *testing.T, h *conformance.Host) {
	bystander := exec.CommandContext(h.Context(), "sh", "-c", "exit 7")
	require.NoError(t, bystander.Start())
	for limit := 5 * time.Millisecond; ; limit += limit / 4 {
		ctx, cancel := context.WithTimeout(h.Context(), limit)
		s, err := h.Runtime.Boot(ctx, h.Spec())
		cancel()
		if err == nil {
			require.NoError(t, s.Kill(h.Context()))
			break
		}
		require.NoError(t, h.Context().Err())
	}
	require.EqualError(t, bystander.Wait(), "exit status 7")
	require.ErrorIs(t, unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WALL, nil), unix.ECHILD)
}

func TestSmallestShape(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		spec := h.Spec()
		spec.Shape = sandbox.Shape{VCPUs: 1, MemoryMB: gvisor.MinMemoryMB, DiskMB: 1, Processes: 16}
		require.Equal(t, "hi", h.Restore(spec, h.Boot(spec).Save()).Sh("echo hi"))
	})
}

func TestRestoreRefusesAnotherBuildOrMounts(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	snapshot := h.Boot(h.Spec()).Save()
	spec := h.Spec()
	spec.Mounts = []sandbox.Mount{{Source: t.TempDir(), Target: "/data"}}
	_, err := h.Runtime.Restore(h.Context(), spec, snapshot)
	require.ErrorContains(t, err, "/data")

	changed := config(t, t.TempDir())
	agent, err := os.ReadFile(changed.Agent)
	require.NoError(t, err)
	changed.Agent = filepath.Join(t.TempDir(), "agent")
	require.NoError(t, os.WriteFile(changed.Agent, append(agent, 0), 0o755))
	other, err := gvisor.New(changed)
	require.NoError(t, err)
	require.NotEqual(t, h.Runtime.Info().Build, other.Info().Build)
	_, err = other.Restore(h.Context(), h.Spec(), snapshot)
	require.ErrorContains(t, err, "build")
}

func TestSnapshotOntoAFullDiskSparesTheSandbox(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		g, dir := h.Boot(h.Spec()), t.TempDir()
		require.NoError(t, unix.Mount("small", dir, "tmpfs", 0, "size=512k"))
		defer func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) }()
		require.ErrorContains(t, g.Snapshot(h.Context(), dir), "no space")
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Empty(t, entries)
		h.Restore(g.Spec, g.Save()).Sh("true")
	})
}

func TestDiffOfAwkwardFiles(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		g := h.Boot(h.Spec())
		// gVisor exports in no fixed order, so the runtime's file may come before or after its links.
		g.Sh("rm /.paddock/agent; echo -n mine >/etc/hosts; ln /etc/hosts /a; ln /etc/hosts /b")
		for range 4 {
			var layer bytes.Buffer
			require.NoError(t, g.Diff(h.Context(), &layer))
			files := map[string]string{}
			for r := tar.NewReader(&layer); ; {
				header, err := r.Next()
				if errors.Is(err, io.EOF) {
					break
				}
				require.NoError(t, err)
				body, err := io.ReadAll(r)
				require.NoError(t, err)
				files[header.Name] = string(body) + files[header.Linkname]
			}
			require.Equal(t, map[string]string{"a": "mine", "b": "mine", "etc/": ""}, files)
		}

		g.Sh("touch /.wh.usr")
		require.ErrorContains(t, g.Diff(h.Context(), io.Discard), ".wh.usr")
	})
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	for cause, spoil := range map[string]func(*gvisor.Config){
		"state directory":       func(c *gvisor.Config) { c.Dir = "" },
		"find runsc":            func(c *gvisor.Config) { c.Runsc = "runsc.missing" },
		"find paddock-sentry":   func(c *gvisor.Config) { c.Sentry += ".missing" },
		"is not paddock-sentry": func(c *gvisor.Config) { c.Sentry = "true" },
		"systrap or kvm":        func(c *gvisor.Config) { c.Platform = "ptrace" },
		"is not runsc":          func(c *gvisor.Config) { c.Runsc = "true" },
		"read the agent":        func(c *gvisor.Config) { c.Agent += ".missing" },
	} {
		c := config(t, filepath.Join(t.TempDir(), strings.Repeat("x", 200)))
		spoil(&c)
		_, err := gvisor.New(c)
		require.ErrorContains(t, err, cause)
	}
}
