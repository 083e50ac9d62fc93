package e2e_test

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/replay"
	"github.com/paddock-rl/paddock/rollout"
)

// replays runs `paddock replay`, which must exit with code, and returns all that it printed.
func (c *cluster) replays(t *testing.T, code int, args ...string) string {
	t.Helper()
	out := c.try(t, "paddock", append([]string{"replay"}, args...)...)
	assert.Equal(t, code, out.Code, "%q:\n%s%s", args, out.Stdout, out.Stderr)
	return out.Stdout + out.Stderr
}

// checkReplays checks that every episode of a batch is annotated, and that the named ones run the same again.
func (b batch) checkReplays(t *testing.T, names ...string) {
	var replays sync.WaitGroup
	replayed := 0
	for name, result := range b.results(t) {
		records, _ := b.trajectory(t, result.LeaseID)
		want := &api.Annotation{Reward: result.Reward, Labels: map[string]string{"status": string(result.Status)}}
		assert.Equal(t, want, records[len(records)-1].Annotation, name)
		if !slices.Contains(names, name) {
			continue
		}
		replayed++
		replays.Go(func() { assert.Contains(t, b.replays(t, 0, result.LeaseID), "ran the same", name) })
	}
	replays.Wait()
	require.Equal(t, len(names), replayed)
	b.requireNoLeases(t)
}

func TestReplayNamesTheStepThatReadsURandom(t *testing.T) {
	b := newBatch(t, shared(t),
		`{"id":"steady","steps":["hostname; date +%Z; echo $LANG; python3 -c 'print(hash(\"a\"))'; perl -e '%h = (a..z); print keys %h'"],"verify":"true"}`,
		`{"id":"dice","steps":["true","printf 'a\\n\\033[2J'; od -An -N6 -tu8 /dev/urandom | tee /n"],`+
			`"verify":"cat /n && cp /n /logs/verifier/reward.txt","reward_range":[0,1e20]}`)
	require.Regexp(t, `stable tasks +1\nunstable tasks +1\n  dice +\S+ \S+; find the step`, finish(t, b.rollout(t, "--repeat", "2")).Stdout)
	var summary rollout.Summary
	require.NoError(t, json.Unmarshal([]byte(finish(t, b.rollout(t, "--repeat", "2", "--json")).Stdout), &summary))
	require.Equal(t, 4, summary.Resumed)
	dice := summary.Stability.Unstable[0].Leases[0]

	require.Regexp(t, `differs at step 2: printf .*/dev/urandom.*\n  stdout, line 2\n    recorded: "\\x1b\[2J +\d+\\n"\n`, b.replays(t, 1, dice))
	require.Regexp(t, `ran the same .*\ngrades are not repeated.*skipped: 1`, b.replays(t, 0, dice, "--ignore", `J +\d+`))
	file := filepath.Join(t.TempDir(), "dice.jsonl")
	require.NoError(t, os.WriteFile(file, []byte(b.must(t, "paddock", "lease", "trajectory", dice, "--json")), 0o600))
	b.replays(t, 0, file, "--exit-codes")

	b.must(t, "paddock", "lease", "annotate", dice, "--reward", "0", "--label", "by=me")
	timeline := b.must(t, "paddock", "lease", "trajectory", dice)
	require.Regexp(t, `(?s) 2  result +exit code 0 after .*out\| \\x1b\[2J.*grade +ok, reward \S+, in place: cat /n.*out\| +\d+\n.*annotation +reward 0 by=me`, timeline)

	text, err := os.ReadFile(b.out)
	require.NoError(t, err)
	for line := range strings.Lines(string(text)) {
		var result rollout.Result
		if require.NoError(t, json.Unmarshal([]byte(line), &result)); result.Name() == "steady" && result.Sample == 0 {
			require.Regexp(t, `^sandbox\nUTC\nC.UTF-8\n-?\d+\n[a-z]+$`, result.Steps[0].Stdout)
			b.replays(t, 0, result.LeaseID)
		}
	}
	s := b.lease(t, api.LeaseRequest{Env: map[string]string{"PYTHONHASHSEED": "random"}})
	require.Equal(t, "random\n", s.sh(t, "echo $PYTHONHASHSEED"))

	s.sh(t, "od -An -N6 -tu8 /dev/urandom >/n")
	s.read(t, "/n")
	require.Contains(t, b.replays(t, 1, s.ID), "differs after step 2: read /n")
	require.Regexp(t, `^Reward +1\nStatus +ok\n`, b.must(t, "paddock", "lease", "grade", s.ID, "--in-place", "--verify", "touch /graded"))
	s.sh(t, "test -e /graded")
	require.Contains(t, b.replays(t, 3, s.ID, "--exit-codes"), "graded in place")
}

func TestReplayOfAllThatALeaseCanDo(t *testing.T) {
	c, ctx := shared(t), t.Context()
	s := c.lease(t, api.LeaseRequest{Env: map[string]string{"E": "e"}})
	inSession := func(command string) {
		req := script(command)
		req.Session = "s"
		s.exec(t, req)
	}
	inSession("cd /tmp; v=$E")

	// A command that outlasts another, and a pause, until an upload lets it end.
	gated := script("touch /began; until [ -e /go ]; do sleep 0.02; done; cat /first")
	gated.ID = "gated"
	var caller sync.WaitGroup
	caller.Go(func() { _, _ = c.API.Exec(ctx, s.ID, gated) })
	s.sh(t, "until [ -e /began ]; do sleep 0.02; done; echo first >/first")
	s.pause(t)
	caller.Wait()
	s.resume(t)
	require.NoError(t, c.API.WriteFile(ctx, s.ID, "/go", strings.NewReader("\xff"), api.WriteOptions{}))
	_, err := c.API.ExecResult(ctx, s.ID, "gated")
	require.NoError(t, err)
	inSession("echo $PWD $v")

	// A process whose first reader leaves early, and whose second joins midway.
	p, err := c.API.StartProcess(ctx, s.ID, api.ProcessRequest{Program: api.Program{Command: "echo up; cat; exit 3"}, OpenStdin: true})
	require.NoError(t, err)
	left := errors.New("left")
	_, err = c.API.Output(ctx, s.ID, p.ID, api.Offsets{}, func(api.OutputEvent) error { return left })
	require.ErrorIs(t, err, left)
	require.NoError(t, c.API.Input(ctx, s.ID, p.ID, strings.NewReader("in\n"), true))
	_, err = c.API.Output(ctx, s.ID, p.ID, api.Offsets{Stdout: 2}, func(api.OutputEvent) error { return nil })
	require.NoError(t, err)

	snapshot, err := c.API.CreateSnapshot(ctx, s.ID, api.SnapshotRequest{})
	require.NoError(t, err)
	_, err = c.API.Move(ctx, s.ID, api.MoveRequest{From: "/first", To: "/moved"})
	require.NoError(t, err)
	s.read(t, "/moved")
	_, err = c.API.SetEgress(ctx, s.ID, api.Egress{})
	require.NoError(t, err)
	_, _ = c.API.Exec(ctx, s.ID, script("kill -9 1; sleep 600"))
	_, err = c.API.Reset(ctx, s.ID, api.ResetRequest{Snapshot: snapshot.ID})
	require.NoError(t, err)
	require.NoError(t, c.API.DeleteSnapshot(ctx, snapshot.ID))
	s.sh(t, "cat /first; od /go")

	group, err := c.API.Fork(ctx, s.ID, api.ForkRequest{Count: 1})
	require.NoError(t, err)
	child := sandbox{Lease: group.Leases[0], API: c.API}
	t.Cleanup(func() { assert.NoError(t, c.API.Release(context.Background(), child.ID)) })
	s.sh(t, "od -N8 /dev/urandom") // no part of the child's past
	child.sh(t, "rm /first")
	child.reset(t)
	child.sh(t, "cat /first")
	c.must(t, "paddock", "lease", "exec", child.ID, "--", "od", "-N8", "/dev/urandom")

	var report replay.Report
	require.NoError(t, json.Unmarshal([]byte(c.replays(t, 1, child.ID, "--json")), &report))
	require.NotNil(t, report.Difference)
	d := report.Difference
	require.Equal(t, []any{child.ID, 3, true, "od -N8 /dev/urandom"}, []any{d.Lease, d.Step, d.After, d.What}, "%+v", d)
	snapshots, err := c.API.Snapshots(ctx, report.Replay)
	require.NoError(t, err)
	require.Empty(t, snapshots)
	leases, err := c.API.Leases(ctx, map[string]string{replay.Label: child.ID})
	require.NoError(t, err)
	require.Empty(t, leases)
}

func TestReplaySaysWhyItCannot(t *testing.T) {
	c := shared(t)
	s := c.lease(t, api.LeaseRequest{})
	s.sh(t, "true")
	_, err := c.API.Dial(t.Context(), s.ID, 1)
	require.Error(t, err)
	require.Regexp(t, `after step 1: what was sent to a port.*\nuntil then it ran the same`, c.replays(t, 3, s.ID))
	require.Contains(t, c.replays(t, 3, s.ID, "--pool", "nosuch"), "nosuch")
	require.Contains(t, c.replays(t, 3, api.NewID()), "no trajectory")
	require.Contains(t, c.replays(t, 125, "nosuch"), "neither the id of a lease nor a file")

	file := filepath.Join(t.TempDir(), "lost.jsonl")
	lost := strings.ReplaceAll(c.must(t, "paddock", "lease", "trajectory", s.ID, "--json"), s.TemplateDigest, "sha256:"+strings.Repeat("0", 64))
	require.NoError(t, os.WriteFile(file, []byte(lost), 0o600))
	require.Contains(t, c.replays(t, 3, file), "template")
}
