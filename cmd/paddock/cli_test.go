package main_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// These tests need a server that misbehaves. The end-to-end tests run the commands against the real one.

// cliAgainst returns a function that runs paddock against handler, and returns all its output and its exit code.
func cliAgainst(t *testing.T, handler http.HandlerFunc) func(args ...string) (string, int) {
	program := filepath.Join(toolchaintest.Binaries(t, "paddock"), "paddock")
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return func(args ...string) (string, int) {
		cmd := exec.CommandContext(t.Context(), program, args...)
		cmd.Env, cmd.Dir = []string{"PADDOCK_ADDR=" + server.URL}, t.TempDir()
		output, _ := cmd.CombinedOutput()
		return string(output), cmd.ProcessState.ExitCode()
	}
}

func TestErrorsAreOneLine(t *testing.T) {
	paddock := cliAgainst(t, func(w http.ResponseWriter, _ *http.Request) {
		httpio.Fail(w, api.Errorf(api.CodeUnauthorized, "bad\n\x1b[2Jtoken"))
	})
	for _, c := range []struct {
		args, says string
		code       int
	}{
		{"pool list", "PADDOCK_TOKEN", 1},
		{"run -- true", "token", 125},
		{"completion tcsh", "tcsh", 2},
		{"dev --slots -1", "--slots must be", 2},
		{"dev --nodes 0", "--nodes must be", 2},
		{"run", "COMMAND", 125},
		{"run --timeout soon true", "90s", 125},
		{"shell l1 --pool p", "new lease", 125},
		{"shell l1 --snapshot s", "--snapshot is for a new lease", 125},
		{"shell l1 --need gpus=1", "--need is for a new lease", 125},
		{"lease create --need cpus=2", "vcpus", 2},
		{"lease create --need vcpus=two", "whole number", 2},
		{"lease create --need gpus=-1", "negative", 2},
		{"lease create --need vcpus=2,runtime=qemu --need gpus=1", "token", 1},
		{"run --snapshot= true", "id or name", 125},
		{"lease create -v data", "NAME:PATH", 2},
		{"lease create -v ./data:/data", "lease cp", 2},
		{"lease create -v data:data", "absolute", 2},
		{"lease create -v data:/data:readonly", "neither ro nor rw", 2},
		{"lease create -v a:/data -v b:/data/b:ro", "neither path", 2},
		{"lease create -v a:/x:y/z/ -v b:/b:c:rw", "token", 1},
		{"lease create --on-expiry sleep", "pause", 2},
		{"lease fork l1 -n 101", "1 to 100", 2},
		{"snapshot create l1 --name a/b", "name", 2},
		{"snapshot delete", "SNAPSHOT", 2},
		{"lease lst", "lst", 2},
		{"lease release", "--label", 2},
		{"lease list -l key", "KEY=VALUE", 2},
		{"port-forward l1 80:0", "1 to 65535", 2},
		{"port-forward l1 0:80", "token", 1},
		{"lease cp a b", "LEASE:PATH", 2},
		{"lease create -n 0", "count", 2},
		{"lease create -t a --snapshot b", "snapshot", 2},
		{"configure --role cpu", "address", 2},
		{"configure --role server --address 127.0.0.1 --spares 1", "--spares is for nodes", 2},
		{"certs renew --role node", "dir", 2},
		{"tenant update acme", "max-leases", 2},
		{"usage --tenant a --all-tenants", "all-tenants", 2},
		{"allocator --tls-cert x", "tls-key", 2},
		{"allocator --log-level loud", "--log-level", 2},
		{"allocator --builds 0", "--builds", 2},
		{"allocator --e2b-pool=", "--e2b-pool", 2},
		{"lease grade l1", "--verify", 2},
		{"lease grade l1 --run ./a", "--cases", 2},
		{"lease grade l1 --verify true --tests tests", "LOCAL:PATH", 2},
		{"lease grade l1 --verify true --reward-range 1,0", "0,100", 2},
		{"lease grade l1 --verify true --tests tests:/tests", "no such file", 1},
		{"check tasks.jsonl --repeat 0", "--repeat", 2},
		{"check tasks.jsonl", "tasks.jsonl: no such file", 1},
		{"rollout tasks.jsonl", "--out", 2},
		{"rollout tasks.jsonl --out r --samples 0", "--samples", 2},
		{"rollout tasks.jsonl --out r", "tasks.jsonl: no such file", 1},
	} {
		output, code := paddock(strings.Fields(c.args)...)
		require.Regexp(t, "^paddock: [[:print:]]+\n$", output, c.args)
		require.Contains(t, output, c.says)
		require.Equal(t, c.code, code, c.args)
	}
}

func TestAResetIsAdvisedOnlyForALeaseThatIsStillHeld(t *testing.T) {
	lease := api.Lease{ID: "l1", State: api.StateFailed, Reason: api.ReasonOOM, Fault: api.FaultGuest}
	paddock := cliAgainst(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodDelete:
			w.WriteHeader(http.StatusNoContent)
		case r.URL.Path == "/v1/leases":
			httpio.Reply(w, http.StatusCreated, api.Lease{ID: "l1", State: api.StateRunning})
		default:
			httpio.Fail(w, lease.Err())
		}
	})
	for args, advised := range map[string]bool{"run -- true": false, "shell": false, "lease exec l1 -- true": true} {
		output, _ := paddock(strings.Fields(args)...)
		require.Contains(t, output, "failed (oom)", args)
		require.Equal(t, advised, strings.Contains(output, "reset"), output)
	}
}

func TestLabelsCannotDriveTheTerminal(t *testing.T) {
	paddock := cliAgainst(t, func(w http.ResponseWriter, _ *http.Request) {
		lease := api.Lease{ID: "l1", Labels: map[string]string{"k": "\x1b]0;x\a\t\r\n\u009b\u202eé"}}
		httpio.Reply(w, http.StatusOK, api.LeaseList{Leases: []api.Lease{lease}})
	})
	output, _ := paddock("lease", "list")
	require.Contains(t, output, `k=\x1b]0;x\a\t\r\n\u009b\u202eé`)
}

func TestRollbackIsShown(t *testing.T) {
	paddock := cliAgainst(t, func(w http.ResponseWriter, _ *http.Request) {
		httpio.Reply(w, http.StatusOK, api.Lease{ID: "l1", State: api.StatePaused, Step: 4, RolledBack: &api.Rollback{Step: 4}})
	})
	output, _ := paddock("lease", "show", "l1")
	require.Regexp(t, `(?s)paused \(rolled back to step 4\)\nStep +4\n.*Expires +never\n.*paddock lease resume l1`, output)
}

func TestTheNodeSaysHowACommandEnded(t *testing.T) {
	cut := []string{api.DisturbedConnectionCut}
	var timed atomic.Bool
	paddock := cliAgainst(t, func(w http.ResponseWriter, r *http.Request) {
		var reply any = api.Lease{State: api.StateRunning, ExpiresAt: time.Now().Add(time.Hour)}
		switch path.Base(r.URL.Path) {
		case "exec":
			reply = api.ExecResult{ExitCode: new(0), Disturbed: cut}
		case "processes":
			var req api.ProcessRequest
			_ = json.NewDecoder(r.Body).Decode(&req)
			timed.Store(req.TimeoutSeconds != nil)
			reply = api.Process{ID: "p", PID: 7}
		case "output":
			reply = api.OutputEvent{Exit: &api.ProcessExit{Disturbed: cut}}
			if timed.Load() {
				reply = api.OutputEvent{Exit: &api.ProcessExit{ExitCode: 137, TimedOut: true}}
			}
		}
		httpio.Reply(w, http.StatusOK, reply)
	})
	for _, c := range []struct {
		flag, says string
		code       int
	}{
		{"--user=root", api.DisturbedConnectionCut, 125},
		{"--session=s", api.DisturbedConnectionCut, 125},
		{"--json", `"verdict"`, 125},
		{"--timeout=1h", "did not finish in 1h", 124},
	} {
		output, code := paddock("lease", "exec", c.flag, "l1", "--", "true")
		require.Equal(t, c.code, code, "%s: %s", c.flag, output)
		require.Contains(t, output, c.says)
	}
}
