package e2e_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/rollout"
)

// batch is a task file and its results.
type batch struct {
	*cluster
	tasks, out string
}

func newBatch(t *testing.T, c *cluster, lines ...string) batch {
	dir := t.TempDir()
	b := batch{cluster: c, tasks: filepath.Join(dir, "tasks.jsonl"), out: filepath.Join(dir, "results.jsonl")}
	require.NoError(t, os.WriteFile(b.tasks, []byte(strings.Join(lines, "\n")), 0o600))
	return b
}

func (b batch) rollout(t *testing.T, flags ...string) *exec.Cmd {
	return b.command(t, "paddock", append([]string{"rollout", b.tasks, "--out", b.out}, flags...)...)
}

// results reads the results by name, and checks that none is there twice.
func (b batch) results(t require.TestingT) map[string]rollout.Result {
	text, err := os.ReadFile(b.out)
	require.NoError(t, err)
	results := map[string]rollout.Result{}
	for line := range bytes.Lines(text) {
		var result rollout.Result
		require.NoError(t, json.Unmarshal(line, &result))
		require.NotContains(t, results, result.Name())
		results[result.Name()] = result
	}
	return results
}

func grade(r rollout.Result) string {
	reward, _ := json.Marshal(r.Reward)
	return fmt.Sprintf("%s %s", r.Status, reward)
}

func transcript(r rollout.Result) string {
	text, _ := json.Marshal(r)
	return string(text)
}

func (c *cluster) requireNoLeases(t *testing.T) {
	t.Helper()
	leases, err := c.API.Leases(t.Context(), nil)
	require.NoError(t, err)
	require.Empty(t, leases)
}

// gatedTask stops in its step until the test writes /go.
const gatedTask = `{"id":"gated","steps":["echo >>/ran; until [ -e /go ]; do sleep 0.05; done"],"verify":"[ $(wc -l </ran) = 1 ]"}`

// awaitGate returns the lease in which gatedTask has reached its step, other than not.
func (b batch) awaitGate(t *testing.T, not string) (id string) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		leases, err := b.API.Leases(context.Background(), map[string]string{"task": "gated"})
		require.NoError(t, err)
		require.Len(t, leases, 1)
		id = leases[0].ID
		require.NotEqual(t, not, id)
		file, err := b.API.ReadFile(context.Background(), id, "/ran")
		require.NoError(t, err)
		require.NoError(t, file.Close())
	})
	return id
}

func (b batch) openGate(t *testing.T, lease string) {
	t.Helper()
	require.NoError(t, b.API.WriteFile(t.Context(), lease, "/go", strings.NewReader(""), api.WriteOptions{}))
}

func TestRolloutGrades(t *testing.T) {
	// In a task, $R stands for the reward file.
	const runsSteps = `"files":{"/a":"echo 0 >$R"},"verify":"sh /a # writes $R"`
	cases := []struct{ id, want, fields string }{
		{"right", "ok 1", `"cwd":"/w","env":{"E":"e"},"files":{"a":"1"},"steps":["echo 2 >>a"],"verify":"[ $(cat /w/a)$E = 12e ]"`},
		{"wrong", "ok 0", `"verify":"exit 3"`},
		{"partial", "ok 0.25", `"verify":"echo 0.25 >$R; false"`},
		{"bad steps", "ok 1", `"steps":["false","sleep 600",""],"timeout_seconds":0.3,"verify":"true"`},
		{"hidden", "ok 1", `"steps":["[ -e /t ] || touch /unseen"],"verify_files":{"/t/v":"#!/bin/sh\n[ -e /unseen ]"},"verify":"/t/v"`},
		{"users", "ok 1", `"user":"user","verify_user":"nobody","cwd":"/w","steps":["whoami >a"],"verify":"[ $(cat a)$(whoami) = usernobody ] && echo 1 >$R"`},

		{"kept daemon", "ok 1", `"keep_processes":true,"steps":["sleep 600 & echo $! >/pid"],"verify":"kill -0 $(cat /pid)"`},
		{"range and key", "ok 70", `"reward_range":[0,100],"reward_key":"b","verify_env":{"B":"70"},"verify":"printf '{\"a\":1,\"b\":%s}' $B >/logs/verifier/reward.json"`},

		{"steps that cannot be sent", "ok 0", `"steps":["\u0000","\ud800"," "],"verify":"false"`},
		{"longest step", "ok 0", `"steps":["#` + strings.Repeat(`\u0001`, api.MaxCommandBytes-1) + `"],"verify":"false"`},
		{"linked verifier", "ok 0", `"steps":["mkdir /logs /m; echo 1 >/m/reward.txt; ln -s /m /logs/verifier"],"verify":"false"`},
		{"planted tests", "ok 1", `"steps":["mkdir -p /t/dir/x; mkfifo /t/fifo; ln -s /dev/null /t/link"],` +
			`"verify_files":{"/t/dir":"a","/t/fifo":"b","/t/link":"c"},"verify":"[ $(cat /t/*) = abc ]"`},
		{"kept daemon of a user", "ok 0", `"user":"user","keep_processes":true,"files":{"/logs/mine":""},"verify":"sleep 0.5; false",` +
			`"steps":["while :; do mv /logs/verifier /logs/v; mkdir /logs/verifier; echo 1 >$R; sleep 0.02; done >/dev/null 2>&1 &"]`},
		{"replaced programs", "ok 0.5", `"steps":["rm /usr/bin/{tar,mkdir,cat,kill,chmod,ln,rm} /etc/passwd"],"verify_files":{"/t/r":"0.5"},"verify":"cp /t/r $R"`},
		{"replaced shell", "ok 0", `"steps":["cp --remove-destination /bin/true /bin/bash"],"verify":"false"`},
		{"wrote to the agent", "", `"steps":["for fd in /proc/1/fd/*; do echo '{}' >$fd & done; sleep 0.2"],"verify":"false"`},
		{"huge logs", "", `"steps":["mkdir /logs; truncate -s 100G /logs/a"],"verify":"false"`},
		{"accounts are a FIFO", "", `"verify_user":"user","steps":["rm /etc/passwd; mkfifo /etc/passwd"],"verify":"false"`},
		{"logs is a file", "ok 1", `"steps":["touch /logs"],"verify":"true"`},
		{"logs is a link", "ok 1", `"steps":["ln -s /tmp /logs"],"verify":"true"`},
		{"tests are blocked", "ok 1", `"steps":["touch /t"],"verify_files":{"/t/a":"x"},"verify":"cat /t/a"`},

		{"slow verifier", "verify_timeout 0", `"verify":"echo 1 >$R; sleep 600","verify_timeout_seconds":0.5`},
		{"full disk", "sandbox_broken 0", `"steps":["for s in 1G 64M 1M 16K 1K; do while fallocate -l $s /f$((n++)); do :; done; done"],"verify":"echo 0 >$R"`},
		{"reward is a FIFO", "invalid_reward 0", `"steps":["echo mkfifo $R >/a"],` + runsSteps},
		{"reward is a directory", "invalid_reward 0", `"steps":["echo mkdir $R >/a"],` + runsSteps},
		{"reward is NaN", "invalid_reward 0", `"steps":["echo 'echo nan >$R' >/a"],` + runsSteps},
		{"reward is huge", "invalid_reward 0", `"steps":["echo 'head -c 50M /dev/zero >$R' >/a"],` + runsSteps},
		{"reward is too high", "reward_out_of_range 0", `"steps":["echo 'echo 2 >$R' >/a"],` + runsSteps},

		{"misspelt verifier", "invalid_task null", `"steps":["true"],"verify":"pytets"`},
		{"unknown field", "invalid_task null", `"step":[],"verify":"true"`},
		{"unknown template", "invalid_task null", `"template":"nosuch","verify":"true"`},
		{"unknown pool", "invalid_task null", `"pool":"nosuch","verify":"true"`},
		{"unknown user", "invalid_task null", `"verify_user":"nosuch","verify":"true"`},
		{"bad file", "invalid_task null", `"files":{"/proc/a":""},"verify":"true"`},
		{"bad test", "invalid_task null", `"steps":["true"],"verify_files":{"/proc/a":""},"verify":"true"`},
	}
	var lines []string
	for _, c := range cases {
		lines = append(lines, fmt.Sprintf(`{"id":%q,%s}`, c.id, strings.ReplaceAll(c.fields, "$R", "/logs/verifier/reward.txt")))
	}
	b := newBatch(t, shared(t), lines...)
	out := finish(t, b.rollout(t, "--json"))
	require.Equal(t, 1, out.Code, out.Stderr)

	results := b.results(t)
	require.Len(t, results, len(cases))
	for _, c := range cases {
		got := results[c.id]
		if c.want == "" { // whether or not the sandbox survives
			assert.Equal(t, new(0.0), got.Reward, transcript(got))
		} else {
			assert.Equal(t, c.want, grade(got), transcript(got))
		}
		assert.LessOrEqual(t, got.Attempts, 1, transcript(got))
	}
	require.Len(t, results["bad steps"].Steps, 3)
	require.True(t, results["bad steps"].Steps[1].TimedOut)
	require.Equal(t, map[string]float64{"a": 1, "b": 70}, results["range and key"].Rewards)
	require.Equal(t, map[string]string{"reward.txt": "0.25\n"}, results["partial"].Logs)
	require.Contains(t, results["right"].TemplateDigest, "sha256:")

	var summary rollout.Summary
	require.NoError(t, json.Unmarshal([]byte(out.Stdout), &summary))
	require.Equal(t, 7, summary.Statuses[rollout.StatusInvalidTask])
	b.requireNoLeases(t)
}

func TestRolloutOfTheDemo(t *testing.T) {
	b := newBatch(t, shared(t))
	b.tasks = "../examples/demo/tasks.jsonl"
	out := finish(t, b.rollout(t, "--table"))
	require.Zero(t, out.Code, out.Stderr)
	require.Regexp(t, `right/leap +ok +1 `, out.Stdout)
	require.Regexp(t, `with changes set aside +\d`, out.Stdout)
	require.Len(t, b.results(t)["wrong/total"].Cases, 2)
	for name, got := range b.results(t) {
		want := 0.0
		if strings.HasPrefix(name, "right/") {
			want = 1
		}
		assert.Equal(t, &want, got.Reward, transcript(got))
		assert.Equal(t, 1, got.Attempts, "%s: %.4000s", name, out.Stderr)
	}
	// How a fork bomb ends depends on the host's load, so that one is no test of a replay.
	b.checkReplays(t, "right/chunks", "wrong/leap", "cheat/planted-reward", "wreck/endless-step", "wreck/kill-init")
}

func TestRolloutGoesOnAfterAnInterruptAndACrash(t *testing.T) {
	b := newBatch(t, shared(t), `{"id":1,"verify":"true"}`, gatedTask)
	first := b.rollout(t, "--parallel", "1")
	require.NoError(t, first.Start())
	lease := b.awaitGate(t, "")
	require.Contains(t, finish(t, b.rollout(t)).Stderr, "another rollout")
	require.NoError(t, first.Process.Signal(os.Interrupt))
	require.Error(t, first.Wait())
	b.requireNoLeases(t)
	before := b.results(t)
	require.Len(t, before, 1)

	second := b.rollout(t)
	require.NoError(t, second.Start())
	lease = b.awaitGate(t, lease)
	require.NoError(t, second.Process.Kill())
	require.Error(t, second.Wait())

	third := b.rollout(t)
	require.NoError(t, third.Start())
	b.openGate(t, b.awaitGate(t, lease))
	require.NoError(t, third.Wait())
	after := b.results(t)
	require.Equal(t, before["1"], after["1"])
	require.Equal(t, "ok 1", grade(after["gated"]))
	b.requireNoLeases(t)
}

func TestRolloutStopsAtABadToken(t *testing.T) {
	b := newBatch(t, shared(t), gatedTask)
	cmd := b.rollout(t)
	cmd.Env = append(cmd.Env, "PADDOCK_TOKEN=pdk_"+strings.Repeat("0", 40))
	out := finish(t, cmd)
	require.Equal(t, 1, out.Code)
	require.Contains(t, out.Stderr, "PADDOCK_TOKEN")
	require.NoFileExists(t, b.out)
}

func TestRolloutNeverScoresOurFaults(t *testing.T) {
	t.Parallel()
	b := newBatch(t, private(t, devcluster.Config{Slots: 1, Spares: -1}), gatedTask)
	crash := func() {
		for _, pid := range sentries(b.cluster) {
			_ = syscall.Kill(pid, syscall.SIGKILL) // a discarded one may have gone meanwhile
		}
	}

	first := b.rollout(t, "--retries", "0")
	require.NoError(t, first.Start())
	lease := b.awaitGate(t, "")
	crash()
	require.Error(t, first.Wait())
	require.Equal(t, "platform_fault null", grade(b.results(t)["gated"]))

	second := b.rollout(t)
	require.NoError(t, second.Start())
	lease = b.awaitGate(t, lease)
	crash()
	lease = b.awaitGate(t, lease)
	// This costs no attempt, and must not run the step again.
	require.NoError(t, b.Allocator.Restart(t.Context(), syscall.SIGKILL))
	b.openGate(t, lease)
	require.NoError(t, second.Wait())
	got := b.results(t)["gated"]
	require.Equal(t, []any{"ok 1", 2, lease}, []any{grade(got), got.Attempts, got.LeaseID}, transcript(got))
}

func TestRolloutGivesEachPhaseItsNetwork(t *testing.T) {
	c := shared(t)
	ports := strings.NewReplacer("PORT", mirroredPool(t, c, "rollout-egress"))
	const look = `curl -sf mirror.test:PORT && printf m >>/seen; curl -sf judge.test:PORT && printf j >>/seen; printf . >>/seen`
	task := func(id, fields, seen string) string {
		return ports.Replace(fmt.Sprintf(`{"id":%q,%s,"steps":[%q],"verify":%q}`, id, fields, look, look+"; grep -xF "+seen+" /seen"))
	}
	b := newBatch(t, c,
		task("both", `"egress":{"allow":["mirror.test:PORT"]},"verify_egress":{"allow":["judge.test:PORT"]}`, "m.j."),
		task("steps only", `"verify_egress":{"allow":[]}`, "mj.."),
		task("none", `"egress":{"allow":[]}`, ".."),
		task("bad egress", `"egress":{"allow":["other.test"]}`, ""),
		task("bad verify_egress", `"verify_egress":{"allow":["other.test"]}`, ""),
	)
	out := finish(t, b.rollout(t, "--pool", "rollout-egress"))
	results := b.results(t)
	require.Len(t, results, 5, out.Stderr)
	for name, got := range results {
		if strings.HasPrefix(name, "bad") {
			assert.Equal(t, "invalid_task null", grade(got), transcript(got))
			assert.Empty(t, got.Steps)
		} else {
			assert.Equal(t, "ok 1", grade(got), transcript(got))
		}
	}
}
