package grading

import (
	"bytes"
	"compress/gzip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/guest"
)

func archiveOf(t *testing.T, name, content string) []byte {
	var files tarball
	files.addFile("/"+name, content, 0o644)
	require.NoError(t, files.writer.Close())
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, err := files.data.WriteTo(w)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return compressed.Bytes()
}

func TestATaskKnowsItsHiddenFiles(t *testing.T) {
	task := taskOf(t, api.GradeRequest{
		Verify: "run", VerifyFiles: map[string]string{"check.py": "assert x"}, MayChange: []string{"conftest.py"},
		VerifyArchives: []api.Archive{
			{Path: "/tests", TarGz: archiveOf(t, "unit/test_a.py", "import a")},
			{Path: "data", TarGz: archiveOf(t, "blob", "\xff")},
		},
	})
	require.Equal(t, []string{"/tests/unit/test_a.py", "/work/check.py", "/work/data/blob"}, task.hidden())
	require.Equal(t, "run\nimport a\nassert x\n", task.guarded.Text)
	require.Equal(t, []string{"/work/conftest.py"}, task.guarded.MayChange)
}

func TestABadArchiveIsTheRequestsFault(t *testing.T) {
	whole := archiveOf(t, "a", "text")
	for want, data := range map[string][]byte{
		"not compressed with gzip": []byte("a tar, or nothing of the kind"),
		"leads outside /tests":     archiveOf(t, "../etc/passwd", ""),
		"unexpected EOF":           whole[:len(whole)-4],
	} {
		_, err := NewTask(api.GradeRequest{VerifyArchives: []api.Archive{{Path: "/tests", TarGz: data}}}, guest.Command{Dir: "/"})
		require.Equal(t, api.CodeInvalid, api.CodeOf(err))
		require.ErrorContains(t, err, want)
	}
}

func TestTasksShareABaselineOnlyIfItWouldBeTheSame(t *testing.T) {
	key := func(request api.GradeRequest) [32]byte {
		request.Verify = "pytest"
		return taskOf(t, request).BaselineKey()
	}
	plain := key(api.GradeRequest{})
	require.Equal(t, plain, key(api.GradeRequest{InPlace: true, KeepProcesses: true}))
	require.NotEqual(t, plain, key(api.GradeRequest{Files: map[string]string{"a.py": ""}}))
	require.NotEqual(t, plain, key(api.GradeRequest{VerifyFiles: map[string]string{"a.py": ""}}))
}
