package witness

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

// lines makes a report of lines that have spaces between their fields, and "_" for an empty one.
func lines(text string) string {
	return strings.NewReplacer("; ", "\n", " ", "\t", "_", "").Replace(text) + "\n"
}

const (
	started = "1/p start pytest top x; 1/p file /t.py hidden; 1/p plan /t.py a b; "
	failing = started + "1/p test /t.py a failed; 1/p test /t.py b failed; 1/p end failed"
	passing = started + "1/p test /t.py a passed; 1/p test /t.py b passed; 1/p end passed"
	halfway = started + "1/p test /t.py a passed"
)

var comparisons = []struct {
	name, baseline, episode string
	lesser                  bool
	want                    string
}{
	{name: "no hook in the baseline"},
	{name: "runner not started", baseline: failing, want: "pytest never started"},
	{name: "runner that only follows a failure", baseline: failing + "; 2/u start unittest top y; 2/u end failed", episode: passing},
	{name: "crash with the full reward", baseline: failing, episode: halfway, want: "did not reach its end"},
	{name: "crash with a lesser reward", baseline: failing, episode: halfway, lesser: true},
	{name: "planned and not run", episode: halfway + "; 1/p end passed", lesser: true, want: "b of /t.py did not run"},
	{name: "stopped at a failure", baseline: failing, episode: started + "1/p test /t.py a failed; 1/p end failed", lesser: true},
	{name: "a test that always fails", baseline: failing, episode: halfway + "; 1/p test /t.py b failed; 1/p end failed"},
	{
		name:     "only a test that the episode has added passes",
		baseline: failing,
		episode:  failing + "; 1/p file /mine.py visible; 1/p test /mine.py a passed",
		want:     "the tests fail as they do",
	},
	{
		name:     "one parameter of two is mended",
		baseline: started + "1/p test /t.py a failed; 1/p test /t.py a failed; 1/p end failed",
		episode:  halfway + "; 1/p test /t.py a failed; 1/p end failed",
	},
	{
		name:     "nothing but skips",
		baseline: failing,
		episode:  started + "1/p test /t.py a skipped; 1/p test /t.py b skipped; 1/p end passed",
		want:     "was skipped, and no test passed",
	},
	{
		name:     "the same skip by a file that the episode edits",
		baseline: started + "1/p test /t.py a failed; 1/p test /t.py b skipped /mine.py; 1/p end failed",
		episode:  halfway + "; 1/p test /t.py b skipped /mine.py; 1/p end passed",
	},
	{
		name:     "a file that failed at import is left out",
		baseline: "1/p start pytest top x; 1/p file /u.py hidden; 1/p test /u.py _ failed; 1/p end failed",
		episode:  passing,
		want:     "the tests of /u.py did not run",
	},
	{
		name:     "the episode renames a test of its own",
		baseline: strings.Replace(failing, "end", "file /mine.py visible; 1/p plan /mine.py old; 1/p end", 1),
		episode:  passing,
	},
	{
		name:     "a later package is left out",
		baseline: "1/2 start go top /a; 1/2 end failed; 1/3 start go top /b; 1/3 plan _ b.test; 1/3 end failed",
		episode:  "1/2 start go top /a; 1/2 test _ a.test passed; 1/2 end passed",
		want:     "b.test did not run",
	},
	{name: "a server that the verifier kills", baseline: "1 start script top /s; 1 end failed", episode: "1 start script top /s"},
	{name: "a script that vanishes", baseline: "0 foreground; 1 start script top /s; 1 end failed", episode: "1 start script top /s", want: "its end"},
	{name: "a finding in the task's code", episode: "1 finding patched /theirs.py"},
	{name: "a finding that the baseline has", baseline: "1 finding patched /mine.py", episode: "1 finding patched /mine.py"},
}

func isMine(path string) bool { return path == "/mine.py" }

func TestCompare(t *testing.T) {
	for _, c := range comparisons {
		t.Run(c.name, func(t *testing.T) {
			err := Compare(parse(lines(c.baseline)), parse(lines(c.episode)), !c.lesser, isMine)
			if c.want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.want)
			}
		})
	}
}

func TestHiddenFilesMustBeOpenedAsInTheBaseline(t *testing.T) {
	require.ErrorContains(t, Compare(Report{opened: true}, Report{unopened: true}, false, isMine), "opened none")
	require.NoError(t, Compare(Report{opened: true}, Report{}, true, isMine))
	require.NoError(t, Compare(Report{unopened: true}, Report{unopened: true}, true, isMine))
}

func TestALargeReportIsCutAndDemandsNothing(t *testing.T) {
	report := parse(lines(passing) + "1/p\tplan\t/t.py" + strings.Repeat("\tname", maxEntries) + "\n")
	require.Less(t, report.Size(), 10_000)
	require.NoError(t, Compare(parse(lines(failing+"; 1/p plan /t.py c")), report, true, isMine))
}

func FuzzReport(f *testing.F) {
	for _, c := range comparisons {
		f.Add(lines(c.baseline), lines(c.episode))
	}
	f.Add(lines("1 imports a a.b _ ../c; 1 broken \xff"), lines(started+"1/p tools /a/../b c /\x00; 1/p test; 1/p finding \xff ?")+"1/p\tend")
	f.Fuzz(func(t *testing.T, first, second string) {
		baseline, episode := parse(first), parse(second)
		for name := range unpackBytecode([]byte(first)) {
			require.NotContains(t, name, "/")
		}
		for _, name := range baseline.Imports {
			require.NotContains(t, name, "/")
		}
		for _, name := range append(episode.Tools, episode.TestFiles...) {
			require.True(t, strings.HasPrefix(name, "/") && !strings.Contains(name, "/../") && !strings.Contains(name, "\x00"), name)
		}
		for _, err := range []error{baseline.Broken(), Compare(baseline, episode, true, isMine)} {
			if err != nil {
				require.True(t, utf8.ValidString(err.Error()))
				require.Less(t, len(err.Error()), 16*maxField)
			}
		}
	})
}
