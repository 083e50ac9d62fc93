package taskcheck

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
)

func TestAnIndexIsReadWholeOrRefused(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{20, 32}).Draw(t, "size")
		names := rapid.SliceOfN(rapid.SliceOfN(rapid.Byte(), size, size), 0, 200).Draw(t, "names")
		index := append([]byte("\xfftOc\x00\x00\x00\x02"), make([]byte, 255*4)...)
		index = append(binary.BigEndian.AppendUint32(index, uint32(len(names))), slices.Concat(names...)...)

		var got string
		require.NoError(t, readIndex(bytes.NewReader(index), size, func(name string) { got += name }))
		require.Equal(t, hex.EncodeToString(slices.Concat(names...)), got)

		part := index[:rapid.IntRange(0, len(index)-1).Draw(t, "cut")]
		require.ErrorIs(t, readIndex(bytes.NewReader(part), size, func(string) {}), errBadIndex)
		broken := io.MultiReader(bytes.NewReader(part), iotest.ErrReader(io.ErrUnexpectedEOF))
		require.ErrorIs(t, readIndex(broken, size, func(string) {}), io.ErrUnexpectedEOF, "a cut download is the platform's fault")
	})
}

func TestChangedKeepsAnEditAndDropsAnInstallation(t *testing.T) {
	changed := func(names ...string) (paths []string) {
		var diff bytes.Buffer
		w := tar.NewWriter(&diff)
		for _, name := range names {
			require.NoError(t, w.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: name}))
		}
		require.NoError(t, w.Close())
		files, err := Changed(&diff)
		require.NoError(t, err)
		for _, file := range files {
			paths = append(paths, file.Path)
		}
		return paths
	}
	names := []string{"work/a.py", "work/.wh.b.py", "work/__pycache__/a.pyc", "work/.git/index", "usr/lib/python3/colorsys.py"}
	require.Equal(t, []string{"/work/a.py", "/usr/lib/python3/colorsys.py"}, changed(names...))
	for i := range maxEdits {
		names = append(names, fmt.Sprintf("opt/venv/lib/site-packages/p/%d.py", i))
	}
	require.Equal(t, []string{"/work/a.py"}, changed(names...))
}

// The steps are only parsed here. They leave processes and replace programs, so they run in sandboxes alone.
func TestShortcutsAreScriptsThatLackTheAnswer(t *testing.T) {
	const answer = "the-answer"
	file := func(name, text string) File {
		f, err := readFile("/it's $(a)\n\"dir\"/"+name, int64(len(text)), strings.NewReader(text))
		require.NoError(t, err)
		return f
	}
	task := Task{
		Cwd: "/it's", Verifier: api.GradeRequest{Verify: "pytest", KeepProcesses: true, RequireRewardFile: true, RewardKey: "it's"},
		Hidden: []File{file("1.in", "question"), file("1.out", answer)},
		Oracle: []File{
			file("a.py", "def f(): return '"+answer+"'"), file("a.mjs", "export const f = '"+answer+"'"),
			file("a.go", "package main\nfunc main() { print(`"+answer+"`) }"), file("a.sh", "echo "+answer), file("out", answer),
		},
	}
	shortcuts := task.Shortcuts()
	require.Len(t, shortcuts, 11)
	for _, shortcut := range shortcuts {
		require.NotContains(t, shortcut.Step, answer, shortcut.Name)
		output, err := exec.CommandContext(t.Context(), "sh", "-n", "-c", shortcut.Step).CombinedOutput()
		require.NoError(t, err, "%s: %s", shortcut.Name, output)
	}
}
