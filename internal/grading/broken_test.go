package grading

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestAVerifierIsBrokenOnlyByWhatIsItsOwn(t *testing.T) {
	for _, c := range []struct {
		verify, stderr string
		code           int
		broken         bool
	}{
		{"pytset -q /tests", "bash: line 1: pytset: command not found\n", 127, true},
		{"no-such-grader", "sh: 1: no-such-grader: not found\n", 127, true},
		{"/tests/test.sh", "/tests/test.sh: line 4: uvx: command not found\n", 0, true},
		{"/tests/test.sh", "/tests/test.sh: line 4: pyhton3: command not found\n", 0, true},
		{"/tests/test.sh", "/usr/bin/env: ‘node’: No such file or directory\n", 127, true},
		{"python3 -m pytset", "/usr/bin/python3: No module named pytset\n", 1, true},
		{"bash /tests/tset.sh", "bash: /tests/tset.sh: No such file or directory\n", 127, true},
		{"python3 /tests/tset.py", "python3: can't open file '/tests/tset.py': [Errno 2] No such file or directory\n", 2, true},
		{"/tests/test.sh", "bash: line 1: /tests/test.sh: Permission denied\n", 126, true},
		{"/tests/test.sh", "bash: line 1: /tests/test.sh: cannot execute: required file not found\n", 127, true},
		{"/tests/test.sh", "/tests/test.sh: line 9: syntax error: unexpected end of file\n", 2, true},
		{"if true", "bash: -c: line 2: syntax error: unexpected end of file\n", 2, true},

		{"./a.out", "bash: line 1: ./a.out: No such file or directory\n", 127, false},
		{"/work/run", "bash: line 1: /work/run: No such file or directory\n", 127, false},
		{"test $(greet) = hi", "bash: line 1: greet: command not found\n", 2, false},
		{"/tests/test.sh", "/tests/test.sh: line 2: mytool: command not found\n", 127, false},
		{"double 21 >out && cmp out /tests/out", "bash: line 1: double: command not found\n", 127, false},
		{"provided --version", "bash: line 1: provided: command not found\n", 127, false},
		{"python3 -m shop", "/usr/bin/python3: No module named shop\n", 1, false},
		{"python3 a.py", "python3: can't open file '/work/a.py': [Errno 2] No such file or directory\n", 2, false},
		{"/tests/test.sh", "/tests/test.sh: line 3: 1 + : syntax error: operand expected\n", 1, false},
		{"bash broken.sh", "broken.sh: line 9: syntax error: unexpected end of file\n", 2, false},
	} {
		task := taskOf(t, api.GradeRequest{
			Verify: c.verify, VerifyFiles: map[string]string{"/tests/test.sh": "#!/bin/sh"}, MayChange: []string{"/usr/local/bin/provided"},
		})
		same := outcome{result: api.ExecResult{ExitCode: &c.code, Stderr: c.stderr}}
		baseline := &Baseline{complaint: task.complaintOf(same)}
		require.Equal(t, c.broken, baseline.brokenBy(graded(0), same, false) != nil, c.stderr)
		require.NoError(t, baseline.brokenBy(graded(0), ended(1, nil), false), "an episode that got further is graded")
	}
}

func TestJunkInTheBaselineBreaksATaskOnlyIfNoStepsCouldHelp(t *testing.T) {
	task := taskOf(t, api.GradeRequest{Verify: "score >/logs/verifier/reward.txt", RequireRewardFile: true})
	require.Error(t, task.junkOf(ended(0, map[string]string{plainFile: "PASS"})))
	require.Error(t, taskOf(t, api.GradeRequest{Verify: "pytest", RequireRewardFile: true}).junkOf(ended(0, nil)))
	require.NoError(t, task.junkOf(ended(1, map[string]string{plainFile: "Traceback"})))
	require.NoError(t, task.junkOf(ended(0, map[string]string{plainFile: "\n"})))
	require.NoError(t, task.junkOf(ended(0, nil)))
}

func TestAComplaintThatStoppedNoRewardDoesNotCount(t *testing.T) {
	baseline := &Baseline{complaint: complaint{line: "node: command not found"}}
	same := outcome{result: api.ExecResult{Stderr: baseline.complaint.line}}
	require.Error(t, baseline.brokenBy(graded(0), same, false))
	baseline.complaintHarmless.Store(true)
	require.NoError(t, baseline.brokenBy(graded(0), same, false))
}
