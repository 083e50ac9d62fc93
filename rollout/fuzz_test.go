package rollout_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/jsonl"
	"github.com/paddock-rl/paddock/rollout"
)

// namesDirectory finds a file that would have this machine's directories read.
func namesDirectory(text []byte) bool {
	lines, _ := jsonl.Read(bytes.NewReader(text))
	for _, line := range lines {
		var fields map[string]json.RawMessage
		if json.Unmarshal(line.Text, &fields) == nil && fields["harbor"] != nil {
			return true
		}
	}
	return false
}

// FuzzTaskFile has each line become an error that names it, or a task that reads back the same, has
// an id of its own, and has files that can all be there at once.
func FuzzTaskFile(f *testing.F) {
	for _, seed := range []string{
		`{"id":7,"pool":"p","image":"a/b:c","env":{"A":"é\n"},"steps":["a",""],"timeout_seconds":1.5e1,"keep_processes":true,"verify":"v"}`,
		"\ufeff" + `{"id":"a","verify":"v","egress":{"allow":["*.a.test:80"]},"user":null}` + "\r\n\r\n" + `{"id":"a","verify":"v"}` + "\x1a",
		`{"id":1,"verify":"v","cwd":"/w","files":{"a":"","b/../c":""},"verify_files":{"/w/a/b":"","a":""}}`,
		"\xff\xfe{\x00}\x00\r\x00[\x00", "\x1f\x8b",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if namesDirectory(text) {
			return
		}
		tasks, err := rollout.ReadTasks(bytes.NewReader(text))
		require.Equal(t, err != nil, len(tasks) == 0)
		ids := map[string]bool{}
		for _, task := range tasks {
			id := task.ID.String()
			require.False(t, id != "" && ids[id], "the id %q is there twice", id)
			ids[id] = true
			written, err := json.Marshal(task)
			require.NoError(t, err)
			if task.Err != nil {
				require.ErrorContains(t, task.Err, fmt.Sprintf("line %d: ", task.Line))
				continue
			}
			again := readTasks(t, string(written))[0]
			require.NoError(t, again.Err)
			rewritten, err := json.Marshal(again)
			require.NoError(t, err)
			require.Equal(t, string(written), string(rewritten))
			requireApart(t, task.Cwd, task.Files)
			requireApart(t, task.Cwd, task.VerifyFiles)
		}
	})
}

func requireApart(t *testing.T, cwd string, files map[string]string) {
	place := func(name string) string {
		if path.IsAbs(name) {
			return path.Clean(name) + "/"
		}
		return path.Join(cwd, name) + "/"
	}
	for a := range files {
		for b := range files {
			require.False(t, a != b && strings.HasPrefix(place(a), place(b)), "%q is at or under %q", a, b)
		}
	}
}
