package build_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/patternmatcher"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
)

func writeFiles(t *testing.T, dir string, files map[string]string) {
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Join(dir, path.Dir(name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
}

func contextOf(t *testing.T, dir, dockerfile string) *bytes.Buffer {
	var archive bytes.Buffer
	require.NoError(t, build.WriteContext(&archive, dir, dockerfile))
	return &archive
}

func TestDockerignore(t *testing.T) {
	dir := t.TempDir()
	const ignore = ".git\n# comment\n\n/*.log\n**/*.pyc\nbuild/\n!build/deep/keep\n.dockerignore\nci\n"
	writeFiles(t, dir, map[string]string{
		".git/HEAD": "", "a.log": "", "src/a.log": "", "src/a.pyc": "", "build/x": "", "build/deep/keep": "", "build/deep/x": "", "ci/Dockerfile": "",
	})
	dockerfile := filepath.Join(dir, "ci/Dockerfile")
	for _, text := range []string{ignore, "\ufeff" + strings.ReplaceAll(ignore, "\n", "\r\n")} {
		writeFiles(t, dir, map[string]string{".dockerignore": text})
		require.Equal(t, "build build/deep build/deep/keep src src/a.log", names(describe(t, contextOf(t, dir, dockerfile))))
	}

	writeFiles(t, dir, map[string]string{"ci/Dockerfile.dockerignore": "*\n!a.log"})
	require.Equal(t, "a.log", names(describe(t, contextOf(t, dir, dockerfile))))

	for text, message := range map[string]string{"[": "pattern", "!": "exclusion", "\xff\xfea\x00": "UTF-8"} {
		writeFiles(t, dir, map[string]string{".dockerignore": text})
		err := build.WriteContext(io.Discard, dir, "")
		require.ErrorContains(t, err, ".dockerignore")
		require.ErrorContains(t, err, message)
	}
	require.ErrorIs(t, build.WriteContext(io.Discard, filepath.Join(dir, "absent"), ""), os.ErrNotExist)
	require.ErrorContains(t, build.WriteContext(io.Discard, dockerfile, ""), "not a directory")
}

func TestContextArrivesAsItWas(t *testing.T) {
	h, dir := newHost(t), t.TempDir()
	writeFiles(t, dir, map[string]string{"run": "#!", "d/é \xff": "odd"})
	require.NoError(t, os.Chmod(filepath.Join(dir, "run"), 0o755|os.ModeSetuid))
	require.NoError(t, os.Chmod(filepath.Join(dir, "d"), 0o750))
	require.NoError(t, os.Chmod(filepath.Join(dir, "d/é \xff"), 0o600))
	require.NoError(t, os.Symlink("../sibling", filepath.Join(dir, "up")))
	require.NoError(t, os.Symlink("/etc", filepath.Join(dir, "abs")))
	require.NoError(t, syscall.Mkfifo(filepath.Join(dir, "fifo"), 0o600))
	require.Equal(t, contextOf(t, dir, ""), contextOf(t, dir, ""))

	layer, err := image.PutLayer(t.Context(), h.store, contextOf(t, dir, ""))
	require.NoError(t, err)
	m, err := h.builder().Dockerfile(t.Context(), build.Dockerfile{Text: "FROM scratch\nCOPY . /app", Context: &layer})
	require.NoError(t, err)
	require.Equal(t, map[string]string{
		"app": "755 0:0 dir", "app/run": "4755 0:0 #!", "app/d": "750 0:0 dir", "app/d/é \xff": "600 0:0 odd",
		"app/up": "-> ../sibling", "app/abs": "-> /etc",
	}, h.files(t, m.Layers...))
}

// Skipping ignored directories gives what asking about every file would, and no file lacks its directory.
func TestRandomDockerignores(t *testing.T) {
	dir, random := t.TempDir(), rand.New(rand.NewPCG(4, 4))
	files := map[string]string{}
	for _, a := range []string{"", "a/", "ab/", "a/a/", "a/b/", "b/a/b/"} {
		files[a+"f"], files[a+"g.x"] = "", ""
	}
	writeFiles(t, dir, files)
	dockerfile := filepath.Join(t.TempDir(), "Dockerfile")
	parts := strings.Fields("a b ab f * ** a* *.x ? [ab]")
	for range 300 {
		var patterns []string
		for range 1 + random.IntN(4) {
			pattern := parts[random.IntN(len(parts))]
			for range random.IntN(3) {
				pattern += "/" + parts[random.IntN(len(parts))]
			}
			patterns = append(patterns, strings.Repeat("!", random.IntN(2))+pattern)
		}
		require.NoError(t, os.WriteFile(dockerfile+".dockerignore", []byte(strings.Join(patterns, "\n")), 0o644))
		got := describe(t, contextOf(t, dir, dockerfile))
		for name := range files {
			ignored, err := patternmatcher.MatchesOrParentMatches(name, patterns)
			require.NoError(t, err)
			require.Equal(t, ignored, got[name] == "", "%s with %q", name, patterns)
		}
		for name := range got {
			require.True(t, path.Dir(name) == "." || got[path.Dir(name)] != "", "%s with %q", name, patterns)
		}
	}
}
