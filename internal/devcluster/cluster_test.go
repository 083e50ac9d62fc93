package devcluster_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/internal/devcluster"
)

// Clusters that do start are tested in package e2e.

func TestRefusesBadConfig(t *testing.T) {
	dir := t.TempDir()
	for want, config := range map[string]devcluster.Config{
		"name a directory":      {},
		"slots must be at most": {Dir: dir, Slots: devcluster.MaxSlots + 1},
		"nodes must be from 1":  {Dir: dir, Nodes: -1},
		"only 1 nodes":          {Dir: dir, Classes: []string{"cpu", "gpu"}},
		"of the class cpu":      {Dir: dir, Classes: []string{"gpu"}},
		"node class \"a b\"":    {Dir: dir, Classes: []string{"a b"}},
		"must be from 0 to 0":   {Dir: dir, Plugins: []devcluster.Plugin{{Path: "device", Nodes: []int{1}}}},
		"no colon":              {Dir: filepath.Join(dir, "a:b")},
		"control character":     {Dir: filepath.Join(dir, "a\nb")},
		"not a directory":       {Dir: "/dev/null/cluster"},
	} {
		_, err := devcluster.Start(t.Context(), config)
		require.ErrorContains(t, err, want)
	}
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, entries)
}

func TestSparesFilesThatAreNotItsOwn(t *testing.T) {
	for _, name := range []string{"env", "run/notes", "logs/notes", "store/notes", "consul/notes", "certs/notes"} {
		dir := t.TempDir()
		file := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o700))
		require.NoError(t, os.WriteFile(file, nil, 0o600))
		_, err := devcluster.Start(t.Context(), devcluster.Config{Dir: dir})
		require.ErrorContains(t, err, "was not made by a Paddock cluster")
		require.FileExists(t, file)
	}
}

func TestRefusesStateThatItCannotRead(t *testing.T) {
	for content, want := range map[string]string{`{"version": 2}`: "has version 2", `{"ver`: "is damaged"} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "paddock-dev.json"), []byte(content), 0o600))
		_, err := devcluster.Start(t.Context(), devcluster.Config{Dir: dir})
		require.ErrorContains(t, err, want)
	}
}

func TestNamesAMissingProgram(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	_, err := devcluster.Start(t.Context(), devcluster.Config{Dir: t.TempDir(), BinDir: t.TempDir()})
	require.ErrorContains(t, err, "paddock is neither in")
}

func TestShellQuote(t *testing.T) {
	word := rapid.StringOf(rapid.RuneFrom([]rune("a/-. \t\n'\"\\$`*~#;é")))
	words := rapid.SliceOfN(word, 500, 500).Example(1)
	script := `printf '%s\0'`
	for _, word := range words {
		script += " " + devcluster.ShellQuote(word)
	}
	out, err := exec.Command("sh", "-c", script).Output()
	require.NoError(t, err)
	require.Equal(t, strings.Join(words, "\x00")+"\x00", string(out))
}
