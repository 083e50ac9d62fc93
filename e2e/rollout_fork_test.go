package e2e_test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestRolloutGradesInForks(t *testing.T) {
	c := shared(t)
	const tests = `"verify_files":{"/tests/want":"right"},"verify":"cmp /a /tests/want"`
	b := newBatch(t, c,
		`{"id":"zigzag","verify_each_step":true,`+tests+`,"steps":["sleep 600 & echo $! >/pid; printf right >/a",`+
			`"printf wrong >/a","[ ! -e /tests ] && kill -0 $(cat /pid) && printf right >/a"]}`,
		`{"id":"wrong",`+tests+`,"steps":["sleep 600 & echo $! >/pid; printf wrong >/a"]}`,
		`{"id":"too high","verify":"cp /a /logs/verifier/reward.txt","files":{"/a":"0"},"steps":["echo 2 >/a"]}`,
	)
	out := finish(t, b.rollout(t, "--verify-in-fork", "--keep-failed", "--parallel", "50"))
	require.Zero(t, out.Code, out.Stdout+out.Stderr)
	results := b.results(t)

	zigzag := results["zigzag"]
	var rewards []*float64
	for _, g := range zigzag.StepGrades {
		rewards = append(rewards, g.Reward)
	}
	require.Equal(t, []*float64{new(1.0), new(0.0), new(1.0)}, rewards, transcript(zigzag))
	left, err := c.API.Snapshots(t.Context(), zigzag.LeaseID)
	require.NoError(t, err)
	require.Empty(t, left)

	wrong, high := results["wrong"], results["too high"]
	require.Equal(t, "ok 0", grade(wrong), transcript(wrong))
	require.Equal(t, "reward_out_of_range 0", grade(high), transcript(high))
	require.Contains(t, out.Stdout, "reward_range")
	require.Contains(t, out.Stdout, "paddock shell --snapshot "+high.Snapshot+"\n")
	shell := c.command(t, "paddock", "shell", "--snapshot", wrong.Snapshot)
	shell.Stdin = strings.NewReader("[ ! -e /tests ] && kill -0 $(cat /pid) && cat /a\n")
	require.Equal(t, output{Stdout: "wrong"}, finish(t, shell))

	c.must(t, "paddock", "snapshot", "delete", wrong.Snapshot, high.Snapshot)
	c.requireNoLeases(t)
}

func TestTreeSearchExample(t *testing.T) {
	c := shared(t)
	program := filepath.Join(t.TempDir(), "treesearch")
	built, err := exec.CommandContext(t.Context(), "go", "build", "-o", program, "../examples/treesearch").CombinedOutput()
	require.NoError(t, err, "%s", built)
	const free = 3
	for range sharedSlots - free {
		c.lease(t, api.LeaseRequest{})
	}
	before, err := c.API.Snapshots(t.Context(), "")
	require.NoError(t, err)

	out := c.must(t, program)
	t.Log(out)
	require.Contains(t, out, "The fix:\n  discounted: return cents * (100 - percent) // 100\n  boxes: return -(-items // per_box)\n")
	require.Contains(t, out, "10 nodes took 12 commands. Replaying each from the start takes 48: 36 saved.")

	after, err := c.API.Snapshots(t.Context(), "")
	require.NoError(t, err)
	require.Len(t, after, len(before))
	leases, err := c.API.Leases(t.Context(), nil)
	require.NoError(t, err)
	require.Len(t, leases, sharedSlots-free)
}
