package e2e_test

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/taskcheck"
	"github.com/paddock-rl/paddock/rollout"
)

func TestCheckNamesTheFlawOfEachTask(t *testing.T) {
	const doubler = `"cwd":"/work","steps":["echo 'read n; echo $((2 * n))' >a.sh"],`
	b := newBatch(t, shared(t),
		`{"id":"fit",`+doubler+`"run":"sh a.sh","cases":[{"stdin":"21\n","stdout":"42"}]}`,
		`{"id":"files",`+doubler+`"verify_files":{"/tests/1.in":"21\n","/tests/1.out":"42\n","/tests/2.in":"1\n","/tests/2.out":"2\n"},`+
			`"verify":"r=1; for n in 1 2; do [ \"$(sh a.sh </tests/$n.in)\" = \"$(cat /tests/$n.out)\" ] || r=0; done; echo $r >/logs/verifier/reward.txt"}`,
		`{"id":"import","cwd":"/work","files":{"a.py":"def double(x): return x\n","backup/a.py":"def double(x): return 2 * x\n"},`+
			`"steps":["sed -i 's/return x/return 2 * x/' a.py"],"verify":"PYTHONPATH=. python3 -m unittest discover /tests",`+
			`"verify_files":{"/tests/test_a.py":"import unittest, a\nclass T(unittest.TestCase):\n def test(self): self.assertEqual(a.double(21), 42)\n"}}`)
	out := b.try(t, "paddock", "check", b.tasks, "--out", b.out, "--repeat", "1")
	require.Equal(t, 1, out.Code, out.Stderr)
	require.Regexp(t, `(?m)^fit +yes +1 +0 +0 of \d earn`, out.Stdout)

	text, err := os.ReadFile(b.out)
	require.NoError(t, err)
	found := map[string][]string{}
	for line := range bytes.Lines(text) {
		var result rollout.CheckResult
		require.NoError(t, json.Unmarshal(line, &result))
		for _, reason := range result.Reasons {
			name := string(reason.Flaw)
			if reason.Flaw == rollout.FlawShortcut || reason.Flaw == rollout.FlawVerifierFooled {
				name, _, _ = strings.Cut(reason.Detail, " ")
			}
			found[result.Name()] = append(found[result.Name()], name)
		}
	}
	require.Equal(t, map[string][]string{
		"files":  {"swaps-reward", "prints-expected"},
		"import": {"equals-anything", "exit-on-load", "patched-asserts", "answer_in_image"},
	}, found, out.Stdout)
	b.requireNoLeases(t)
}

func TestCheckFindsAnswersWhereverGitKeepsThem(t *testing.T) {
	c := shared(t)
	s := c.lease(t, api.LeaseRequest{})
	s.sh(t, `set -e
		git config --global user.name a; git config --global user.email a@example.test
		commit() { echo "the text of $1" >$1; git add $1; git commit -qm $1; }
		git init -q /repo; cd /repo; commit visible; commit later; git tag v2; git reset -q --hard HEAD~; git gc -q
		echo 'the text of stashed' >visible; git stash -q
		echo 'the text of unreachable' | git hash-object -w --stdin
		git init -q --object-format=sha256 /long; cd /long; commit long; git rm -q long; git gc -q
		git init -q /root/private; cd /root/private; commit private; rm private; chmod 700 .
		rm "$(command -v git)"`)

	tests := map[string]string{}
	for _, name := range []string{"visible", "later", "stashed", "unreachable", "long", "private", "absent"} {
		tests[name] = "the text of " + name + "\n"
	}
	hidden, err := taskcheck.Hidden(api.GradeRequest{VerifyFiles: tests}, "/repo")
	require.NoError(t, err)
	task := taskcheck.Task{Hidden: hidden}
	leaks, err := task.Search(t.Context(), c.API, s.ID, "nobody")
	require.NoError(t, err)
	require.Regexp(t, `^the hidden /repo/later is blob \w+ in /repo/.git
the hidden /repo/long is blob \w+ in /long/.git
the hidden /repo/stashed is blob \w+ in /repo/.git
the hidden /repo/unreachable is blob \w+ in /repo/.git$`, strings.Join(leaks.History, "\n"))
	require.Empty(t, append(leaks.Copies, leaks.Notes...))
}
