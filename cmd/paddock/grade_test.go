package main_test

import (
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func TestGradeTakesATaskLineAndPrintsOnlyText(t *testing.T) {
	const hostile = "\x1b]0;x\a\u009b\u202e"
	requests := make(chan api.GradeRequest, 1)
	paddock := cliAgainst(t, func(w http.ResponseWriter, r *http.Request) {
		if path.Base(path.Dir(r.URL.Path)) == "faulty" {
			httpio.Reply(w, http.StatusOK, api.Ungraded(api.GradePlatformFault, errors.New(hostile)))
			return
		}
		var req api.GradeRequest
		_ = json.NewDecoder(r.Body).Decode(&req)
		requests <- req
		httpio.Reply(w, http.StatusOK, api.Grade{
			Status: api.GradeOK, Reward: new(0.0), Rewards: map[string]float64{hostile: 0}, SetAside: []string{"/" + hostile},
			Verify: &api.ExecResult{ExitCode: new(1), Stdout: "1 failed\n" + hostile},
		})
	})
	dir := t.TempDir()
	write := func(name, text string) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		return filepath.Join(dir, name)
	}
	line := write("line", `{"id":1,"steps":["x"],"user":"nobody","cwd":"/a","verify":"make","keep_processes":true,"may_change":["/x"]}`)

	output, code := paddock("lease", "grade", "l1", "--from", line, "--cwd", "/b", "--keep-processes=false", "--may-change", "/y",
		"--reward-range", "-5,5", "--tests", write("t.sh", "true")+":/tests/")
	require.Equal(t, 0, code, output)
	require.Equal(t, api.GradeRequest{
		Cwd: "/b", Verify: "make", MayChange: []string{"/x", "/y"}, RewardRange: []float64{-5, 5}, VerifyFiles: map[string]string{"/tests/t.sh": "true"},
	}, <-requests)
	require.Regexp(t, `(?s)^Reward +0\nStatus +ok\n.*Set aside +/.*exit code 1.*stdout:\n  1 failed\n`, output)
	require.Regexp(t, `^[[:print:]\n]+$`, output)

	output, code = paddock("lease", "grade", "faulty", "--run", "./a", "--cases", write("cases", `{"stdin":"1","stdout":"2"}`))
	require.Equal(t, 1, code, output)
	require.Regexp(t, `^Reward +null\nStatus +platform_fault\n[[:print:]\n]+$`, output)

	output, code = paddock("lease", "grade", "l1", "--from", write("misspelt", `{"verify":"make","keep_process":true}`))
	require.Equal(t, 1, code)
	require.Contains(t, output, "keep_process")
}
