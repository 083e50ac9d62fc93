package rollout_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/paddock-rl/paddock/rollout"
)

func readTasks(t *testing.T, text string) []rollout.Task {
	t.Helper()
	tasks, err := rollout.ReadTasks(strings.NewReader(text))
	require.NoError(t, err)
	return tasks
}

func randomText(random *rand.Rand) string {
	alphabet := []rune("ab \"\\\n\r\t{}é語😀\u2028\ufeff\u0a0d")
	text := []rune("x")
	for range random.IntN(12) {
		text = append(text, alphabet[random.IntN(len(alphabet))])
	}
	return string(text)
}

func randomLines(t *testing.T, random *rand.Rand) (lines []string) {
	for i := range 1 + random.IntN(5) {
		line, err := json.Marshal(map[string]any{
			"id":     []any{i, fmt.Sprint(randomText(random), i)}[random.IntN(2)],
			"verify": randomText(random),
			"steps":  []string{randomText(random), randomText(random)},
			"files":  map[string]string{randomText(random): strings.Repeat(randomText(random), 1<<random.IntN(14))},
		})
		require.NoError(t, err)
		lines = append(lines, string(line))
	}
	return lines
}

func TestAnySavedFormReadsLikeTheCleanOne(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	for range 150 {
		lines := randomLines(t, random)
		newline, text := pick("\n", "\r\n", "\r"), ""
		for _, line := range lines {
			text += pick("", newline, " \t"+newline) + line + pick("", "  ") + newline
		}
		text = strings.TrimSuffix(text, pick("", newline))
		if form := random.IntN(6); form < 4 {
			bom := []unicode.BOMPolicy{unicode.UseBOM, unicode.IgnoreBOM}[form%2]
			var err error
			text, err = unicode.UTF16(unicode.Endianness(form < 2), bom).NewEncoder().String(text)
			require.NoError(t, err)
		} else if form == 4 {
			text = "\ufeff" + text
		}

		tasks := readTasks(t, text)
		require.Len(t, tasks, len(lines))
		for i, task := range tasks {
			require.NoError(t, task.Err)
			again, err := json.Marshal(task)
			require.NoError(t, err)
			require.JSONEq(t, lines[i], string(again))
		}
	}
}

func TestADamagedLineLosesNoOther(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	const first, last = `{"id":"first","verify":"true"}`, `{"id":"last","verify":"true"}`
	for range 2000 {
		line := []byte(`{"id":7,"steps":["a","b"],"files":{"/a":"é"},"timeout_seconds":1.5,"keep_processes":true,"verify":"v"}`)
		for range 1 + random.IntN(3) {
			const damage = "{}[]\":,\\0-e \x00\xff"
			line[1+random.IntN(len(line)-1)] = damage[random.IntN(len(damage))]
		}
		tasks := readTasks(t, first+"\n"+string(line)+"\n"+last)
		require.Len(t, tasks, 3)
		require.NoError(t, tasks[0].Err)
		require.NoError(t, tasks[2].Err)
		if tasks[1].Err != nil {
			require.ErrorContains(t, tasks[1].Err, "line 2: ")
		} else {
			require.True(t, json.Valid(line), "%q", line)
		}
	}
}

func TestBadLinesNameTheirField(t *testing.T) {
	for fields, want := range map[string]string{
		`"verfy":"x"`:                            `unknown field "verfy"`,
		`"Steps":[]`:                             `unknown field "Steps"`,
		`"verify":"again"`:                       `"verify" is given twice`,
		`"steps":"ls"`:                           `"steps" must be a list of strings`,
		`"steps":["ls",null]`:                    `"steps" must be a list of strings`,
		"\"user\":\"caf\xe9\"":                   `"user" is not UTF-8`,
		`"run":"cat"`:                            "verify or run, not both",
		`"cases":[{"stdot":""}]`:                 `"cases" must be like`,
		`"reward_range":[1]`:                     "reward_range must be",
		`"may_change":[""]`:                      "may_change[0]",
		`"timeout_seconds":"5"`:                  `"timeout_seconds" must be a number`,
		`"verify_timeout_seconds":-1`:            `verify_timeout_seconds must be`,
		`"keep_processes":"true"`:                `"keep_processes" must be true or false`,
		`"egress":["pypi.org"]`:                  `"egress" must be like`,
		`"egress":{"allow":[],"deny":[]}`:        `"egress" must be like`,
		`"verify_egress":{}`:                     `"verify_egress": "allow" is missing`,
		`"verify_egress":{"allow":["a b"]}`:      `"verify_egress"`,
		`"pool":"a b"`:                           `"pool"`,
		`"image":"a b"`:                          `"image"`,
		`"image":"a","template":"b"`:             "not both",
		`"env":{"A=":""}`:                        `"env"`,
		`"files":{"a":1}`:                        `"files" must be an object`,
		`"files":{"a":"1","a":"2"}`:              `"files" has "a" twice`,
		`"files":{"/a":"1","/b/../a":"2"}`:       `are the same file`,
		`"files":{"a":"","a/b/c":""}`:            `"a/b/c" cannot lie under it`,
		`"verify_files":{"./a/b":"","a":""}`:     `"./a/b" cannot lie under it`,
		`"verify_files":{"/":""}`:                `verify_files: `,
		`"verify_files":{"/logs/verifier/a":""}`: `verify_files: `,
	} {
		task := readTasks(t, "\n{"+fields+`,"verify":"true","id":"t"}`)[0]
		require.ErrorContains(t, task.Err, "line 2: ", fields)
		require.ErrorContains(t, task.Err, want)
		require.Equal(t, "t", task.ID.String())
	}
}

func TestIDs(t *testing.T) {
	var ids []string
	for i, task := range readTasks(t, `{"id":12345678901234567890,"verify":"x","steps":null}
		{"id":"1","verify":"x"}
		{"id":1,"verify":"x"}
		{"id":true,"verify":"x"}
		{"id":"","verify":"x"}
		{"verify":"x"}`) {
		id, err := json.Marshal(task.ID)
		require.NoError(t, err)
		if ids = append(ids, string(id)); i >= 2 {
			require.ErrorContains(t, task.Err, `field "id"`)
		}
	}
	require.Equal(t, []string{"12345678901234567890", `"1"`, "null", "null", "null", "null"}, ids)
}

func TestFilesWithoutTasks(t *testing.T) {
	for text, want := range map[string]string{"": "no task", "\ufeff\r\n": "no task", "\x1f\x8b\x08": "gunzip"} {
		_, err := rollout.ReadTasks(strings.NewReader(text))
		require.ErrorContains(t, err, want)
	}
}
