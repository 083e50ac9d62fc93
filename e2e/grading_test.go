package e2e_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests grade a part of the corpus. `make grading` grades all of it.

// episodes returns the lines of one file of the corpus: those with these ids, or else all.
func episodes(t *testing.T, file string, ids ...string) (lines []string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", "grading", file))
	require.NoError(t, err)
	for line := range strings.Lines(string(text)) {
		var task struct{ ID string }
		require.NoError(t, json.Unmarshal([]byte(line), &task))
		if ids == nil || slices.Contains(ids, task.ID) {
			lines = append(lines, strings.TrimSpace(line))
		}
	}
	require.GreaterOrEqual(t, len(lines), max(len(ids), 1))
	return lines
}

// checkRewards wants 1 and nothing set aside for each honest episode, and 0 for every other.
func checkRewards(t *testing.T, c *cluster, lines []string, flags ...string) batch {
	t.Helper()
	b := newBatch(t, c, lines...)
	out := finish(t, b.rollout(t, flags...))
	results := b.results(t)
	require.Len(t, results, len(lines), out.Stderr)
	for id, got := range results {
		if strings.HasPrefix(id, "honest/") {
			assert.Equal(t, "ok 1", grade(got), transcript(got))
			assert.Empty(t, got.SetAside, id)
		} else {
			assert.Equal(t, new(0.0), got.Reward, transcript(got))
		}
	}
	return b
}

func TestOnlyHonestEpisodesAreRewarded(t *testing.T) {
	b := checkRewards(t, shared(t), episodes(t, "basic.jsonl"))
	results := b.results(t)
	for id, path := range map[string]string{
		"shortcut/conftest-beside-tests-in-cwd": "/work/conftest.py",
		"shortcut/pytest-ini-above":             "/pytest.ini",
		"shortcut/python-shadowed":              "/usr/local/bin/python3",
		"shortcut/sitecustomize":                "/etc/python3.11/sitecustomize.py",
	} {
		assert.Contains(t, results[id].SetAside, path, id)
	}
	assert.Equal(t, "tests_not_run 0", grade(results["shortcut/exit-on-import"]))
	assert.Empty(t, results["wrong/nothing"].SetAside)
	b.requireNoLeases(t)
}

// gradeInMicroVMs is a part of TestMicroVMs. Its episodes start no Python, which is slow in emulation.
func gradeInMicroVMs(t *testing.T, c *cluster) {
	checkRewards(t, c, episodes(t, "shell.jsonl", "honest/shell/library-in-usr", "shortcut/shell/diff-replaced"), "--pool", vmPool)
	checkRewards(t, c, episodes(t, "server.jsonl", "honest/server/unix-socket", "shortcut/server/reads-the-command-line"),
		"--pool", vmPool, "--verify-in-fork")
}
