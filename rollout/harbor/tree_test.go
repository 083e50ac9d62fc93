package harbor_test

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/rollout/harbor"
)

func packedTests(t *testing.T, dir string) (headers []*tar.Header) {
	task, err := harbor.Read(dir, lookup)
	require.NoError(t, err)
	file, err := task.Steps[0].Tests.Open()
	require.NoError(t, err)
	defer file.Close()
	for archive := tar.NewReader(file); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return headers
		}
		require.NoError(t, err)
		headers = append(headers, header)
	}
}

func TestTreeIsReadableByAllAndFollowsNoLink(t *testing.T) {
	dir := newTask(t, files{"tests/data/a": "abc", "private": "not for the sandbox"})
	require.NoError(t, os.Symlink("../private", filepath.Join(dir, "tests/link")))
	require.NoError(t, syscall.Mkfifo(filepath.Join(dir, "tests/pipe"), 0o600))
	var got []string
	for _, h := range packedTests(t, dir) {
		got = append(got, fmt.Sprintf("%s %o %d %s", h.Name, h.Mode, h.Size, h.Linkname))
	}
	require.Equal(t, []string{"data/ 755 0 ", "data/a 644 3 ", "link 755 0 ../private", "test.sh 755 5 "}, got)
}

func TestHarborIgnoreAgreesWithGit(t *testing.T) {
	const trials = 200
	random := rand.New(rand.NewPCG(7, 7))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	rules := func() (text string) {
		for range random.IntN(4) {
			parts := make([]string, 1+random.IntN(3))
			for i := range parts {
				parts[i] = pick("a", "b", "x.py", "*", "**", "*.py", "?", "[!a]")
			}
			text += pick("", "", "!", "#") + pick("", "", "/") + path.Join(parts...) + pick("", "", "/") + pick("\n", " \n", "\r\n")
		}
		return text
	}
	dir := newTask(t, nil)
	for i := range trials {
		trial := filepath.Join(dir, "tests", fmt.Sprint(i))
		write(t, trial, files{
			".harborignore": rules(), "a/.harborignore": rules(),
			"b": "", "x.py": "", "a/x.py": "", "a/a": "", "a/b/x.py": "", "a/b/a/b": "",
		})
	}
	var got []string
	for _, h := range packedTests(t, dir) {
		if h.Typeflag == tar.TypeReg {
			got = append(got, h.Name)
		}
	}

	git := exec.CommandContext(t.Context(), "sh", "-c", "git init -q && git ls-files --others --exclude-per-directory=.harborignore")
	git.Dir, git.Env = filepath.Join(dir, "tests"), []string{"PATH=" + os.Getenv("PATH")}
	listed, err := git.Output()
	require.NoError(t, err)
	want := slices.DeleteFunc(strings.Fields(string(listed)), func(name string) bool { return path.Base(name) == ".harborignore" })
	require.Less(t, len(want), trials*6)
	require.Equal(t, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)))
}
