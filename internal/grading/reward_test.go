package grading

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/guest"
)

func taskOf(t *testing.T, request api.GradeRequest) *Task {
	t.Helper()
	require.NoError(t, request.Validate())
	task, err := NewTask(request, guest.Command{Script: request.Verify + request.Run, Dir: "/work", Env: []string{"PATH=/bin"}})
	require.NoError(t, err)
	return task
}

func ended(code int, files map[string]string) outcome {
	return outcome{result: api.ExecResult{ExitCode: &code}, logs: files}
}

// The Python SDK's tests read the same vectors.
func TestRewardFilesScoreAsTheVectorsSay(t *testing.T) {
	text, err := os.ReadFile("testdata/rewards.json")
	require.NoError(t, err)
	var vectors []struct {
		Name        string
		Files       map[string]string
		ExitCode    *int      `json:"exit_code"`
		RewardRange []float64 `json:"reward_range"`
		RewardKey   string    `json:"reward_key"`
		Status      api.GradeStatus
		Reward      *float64
	}
	require.NoError(t, json.Unmarshal(text, &vectors))
	require.NotEmpty(t, vectors)
	for _, v := range vectors {
		request := api.GradeRequest{RewardRange: v.RewardRange, RewardKey: v.RewardKey}
		o := outcome{result: api.ExecResult{ExitCode: v.ExitCode, TimedOut: v.ExitCode == nil}, logs: v.Files}
		grade := score(request, rewardSource{files: rewardFiles, required: true}, o)
		require.Equal(t, v.Status, grade.Status, v.Name)
		require.Equal(t, v.Reward, grade.Reward, v.Name)
		require.Equal(t, v.Status != api.GradeOK, grade.Error != nil, v.Name)
	}
}

func TestEveryNumberOfRewardJSONComesBack(t *testing.T) {
	o := ended(0, map[string]string{namedFile: `{"reward": 0.5, "passed": true, "seconds": 90, "note": "true"}`})
	grade := score(api.GradeRequest{}, rewardSource{files: rewardFiles}, o)
	require.Equal(t, map[string]float64{"reward": 0.5, "passed": 1, "seconds": 90}, grade.Rewards)
}

func TestOnlyARewardFileThatTheVerifierUsesCounts(t *testing.T) {
	const writes = "if pytest; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
	one, forged := map[string]string{plainFile: "1"}, map[string]string{plainFile: "0", namedFile: `{"reward": 1}`}
	for _, c := range []struct {
		name       string
		request    api.GradeRequest
		inBaseline []string
		episode    outcome
		want       float64
	}{
		{"it has none", api.GradeRequest{Verify: "pytest"}, nil, ended(1, one), 0},
		{"it has the other", api.GradeRequest{Verify: writes}, []string{plainFile}, ended(0, forged), 0},
		{"it names the other, and hung in the baseline", api.GradeRequest{Verify: writes}, nil, ended(0, forged), 0},
		{"its own is gone", api.GradeRequest{Verify: writes}, []string{plainFile}, ended(0, nil), 0},
		{"it was killed", api.GradeRequest{Verify: writes}, []string{plainFile}, ended(137, one), 0},
		{"it was aborted", api.GradeRequest{Verify: "set -eu\n" + writes}, []string{plainFile}, ended(1, one), 0},
		{"its own", api.GradeRequest{Verify: "/opt/grade"}, []string{plainFile}, ended(1, one), 1},
		{"it writes 1 only after a success", api.GradeRequest{Verify: "pytest && echo 1 >/logs/verifier/reward.txt"}, nil, ended(1, one), 0},
		{"it writes one only after a success", api.GradeRequest{Verify: "/opt/grade"}, nil, ended(0, map[string]string{plainFile: ".5"}), 0.5},
		{"it gives partial credit", api.GradeRequest{Verify: "grade --to /logs/verifier/reward.txt"}, nil, ended(1, map[string]string{plainFile: ".5"}), 0.5},
		{"the episode is trusted", api.GradeRequest{Verify: "pytest", MayChange: []string{"/"}}, nil, ended(1, one), 1},
	} {
		grade := score(c.request, taskOf(t, c.request).sourceOf(c.inBaseline, c.episode), c.episode)
		require.InDelta(t, c.want, *grade.Reward, 0, c.name)
	}
}

func TestNoRewardFileLeadsToNullOrOutOfTheRange(t *testing.T) {
	fragments := rapid.SampledFrom([]string{"{", "}", `"reward"`, `"a"`, ":", ",", "1", "9", ".", "e", "-", "true", "null", "nan", "\x00", "\n", "\ufeff"})
	rapid.Check(t, func(t *rapid.T) {
		var text string
		for _, fragment := range rapid.SliceOfN(fragments, 0, 9).Draw(t, "text") {
			text += fragment
		}
		o := ended(rapid.IntRange(0, 1).Draw(t, "exit"), map[string]string{rapid.SampledFrom(rewardFiles).Draw(t, "file"): text})
		grade := score(api.GradeRequest{}, rewardSource{files: rewardFiles}, o)
		require.InDelta(t, 0, *grade.Reward, 1)
		_, err := json.Marshal(grade)
		require.NoError(t, err)
	})
}

func TestCasesIgnoreOnlyTrailingWhiteSpace(t *testing.T) {
	for got, same := range map[string]bool{
		"1 2\n3\n": true, "1 2\n3": true, "1 2 \r\n3\r\n\n": true,
		"1  2\n3\n": false, " 1 2\n3\n": false, "1 2\n\n3\n": false, "1 2 3\n": false, "1 2\n": false, "": false,
	} {
		require.Equal(t, same, sameOutput(got, "1 2\n3\n"), "%q", got)
	}
}
