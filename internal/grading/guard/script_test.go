package guard

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnswers(t *testing.T) {
	expected := []string{"/tests/expected.txt"}
	for script, want := range map[string][]string{
		"setpriv --reuid=nobody python3 - </tests/in.txt | diff - /tests/expected.txt": expected,
		"# See expected.txt\nif cmp -s out \"$DIR/expected.txt\"; then :; fi":          expected,
		`[ "$(./solve)" = "$(cat /tests/expected.txt)" ]`:                              expected,
		"./solve; diff /tests/in.txt /tests/expected.txt":                              expected,
		"su app -c 'diff out /tests/expected.txt'":                                     nil,
		"./solve /tests/expected.txt; diff out /tests/expected.txt":                    nil,
		"diff out /tests/expected.txt; (":                                              nil,
	} {
		task := Task{
			Verify: "bash /tests/test.sh", Text: "bash /tests/test.sh\n" + script,
			Hidden: files{"/tests/test.sh": script, "/tests/expected.txt": "1", "/tests/in.txt": "1"},
		}
		require.Equal(t, want, Answers(task), script)
		task.Verify = "su app -c /tests/test.sh"
		require.Empty(t, Answers(task), script)
	}
}

func TestTestDirs(t *testing.T) {
	task := Task{
		Cwd:         "/test/app",
		Hidden:      files{"/tests/a": "", "/hidden_tests/a/b": "", "/testbed/a": "", "/test/a": "", "/tests.sh": "", "/data/a": ""},
		ArchiveDirs: []string{"/tests/more", "/opt/checks/", "/test/app"},
	}
	require.Equal(t, []string{"/hidden_tests", "/opt/checks", "/tests"}, TestDirs(task))
}
