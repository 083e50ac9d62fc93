package replay_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/replay"
)

// recorder writes records as nodes do.
type recorder struct {
	records []api.Record
	epoch   uint64
	seq     int
	step    int
}

func (r *recorder) add(record api.Record) {
	r.seq++
	record.Lease, record.Epoch, record.Seq, record.At = "lease", r.epoch, r.seq, time.Unix(int64(len(r.records)), 0)
	r.records = append(r.records, record)
}

func (r *recorder) place() {
	r.epoch, r.seq = r.epoch+1, 0
	r.add(api.Record{Kind: api.KindStart, Start: &api.Start{Step: r.step}})
}

func (r *recorder) command(id string) {
	r.add(api.Record{Kind: api.KindCommand, ID: id, Command: &api.ExecRequest{Program: api.Program{Command: id}}})
}

func (r *recorder) result(id string) {
	r.step++
	r.add(api.Record{Kind: api.KindResult, ID: id, Result: &api.ExecResult{Step: r.step}})
}

func (r *recorder) cut(ids []string) {
	for _, id := range ids {
		r.add(api.Record{Kind: api.KindResult, ID: id, Error: api.Errorf(api.CodeConflict, "paused or reset")})
	}
}

func (r *recorder) write(call api.Call) { r.add(api.Record{Kind: api.KindWrite, Call: &call}) }

func outline(t require.TestingT, records []api.Record) (lines []string) {
	plan, err := replay.NewPlan(records, "")
	require.NoError(t, err)
	for _, a := range plan.Actions {
		switch {
		case a.Counted:
			lines = append(lines, fmt.Sprint(a.Op, " ", a.ID, " ", a.Step))
		case a.Op != replay.OpEgress:
			lines = append(lines, fmt.Sprint(a.Op, " ", a.ID))
		}
	}
	return lines
}

func TestAPlanIsWhatTheGuestLivedThrough(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var r recorder
		var lived, running []string
		checkpoint, saved := 0, 0 // a step, and the length of lived then
		rolledBack := false
		stepped := func(line string) {
			lived = append(lived, fmt.Sprint(line, " ", r.step))
			if len(running) == 0 && rapid.Bool().Draw(t, "checkpoint") {
				checkpoint, saved = r.step, len(lived)
			}
		}
		r.place()
		t.Repeat(map[string]func(*rapid.T){
			"launch": func(t *rapid.T) {
				id := rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "id")
				if !slices.Contains(running, id) {
					r.command(id)
					lived, running = append(lived, "launch "+id), append(running, id)
				}
			},
			"finish": func(t *rapid.T) {
				if len(running) > 0 {
					i := rapid.IntRange(0, len(running)-1).Draw(t, "which")
					id := running[i]
					running = slices.Delete(running, i, i+1)
					r.result(id)
					stepped("result " + id)
				}
			},
			"write": func(*rapid.T) {
				if r.step > checkpoint { // TestWhatCannotBeReplayed has one right after a checkpoint
					r.write(api.Call{Method: "PUT", Route: "/files?path=a"})
					lived = append(lived, "call ")
				}
			},
			"reset": func(*rapid.T) {
				r.add(api.Record{Kind: api.KindReset})
				r.cut(running)
				r.step, running = r.step+1, nil
				stepped("reset ")
			},
			"pause": func(*rapid.T) {
				r.add(api.Record{Kind: api.KindState, State: &api.StateChange{State: api.StatePaused}})
				r.cut(running)
				if r.place(); r.step == checkpoint {
					saved = len(lived)
				}
			},
			"lose the node": func(*rapid.T) {
				r.step, lived, running, rolledBack = checkpoint, lived[:saved], nil, true
				r.place()
			},
		})
		r.add(api.Record{Kind: api.KindState, State: &api.StateChange{State: api.StateEnded}})
		mixed := rapid.Permutation(slices.Concat(r.records, r.records, []api.Record{{Kind: api.KindAnnotation}})).Draw(t, "order")
		require.Equal(t, strings.Join(lived, "\n"), strings.Join(outline(t, mixed), "\n"))

		if i := rapid.IntRange(1, len(r.records)-1).Draw(t, "lost"); !rolledBack && r.records[i-1].Epoch == r.epoch && i < len(r.records)-1 {
			require.Contains(t, outline(t, slices.Delete(r.records, i, i+1)), "stop "+r.records[i].ID) // which is now the record after it
		}
	})
}

func TestACallComesBeforeTheResultThatWaitedForIt(t *testing.T) {
	var r recorder
	r.place()
	r.command("a")
	r.result("a")
	r.write(api.Call{Method: "PUT", Route: "/files?path=gate", BeganAt: r.records[1].At.Add(time.Millisecond)})
	require.Equal(t, []string{"launch a", "call ", "result a 1"}, outline(t, r.records))
}

func TestWhatCannotBeReplayed(t *testing.T) {
	for cause, record := range map[string]func(*recorder){
		"3 of its records were dropped": func(r *recorder) { r.add(api.Record{Kind: api.KindReset, Dropped: 3}) },
		"too large to be recorded":      func(r *recorder) { r.write(api.Call{Method: "PUT", Route: "/files?path=a", Omitted: true}) },
		"sent to a port":                func(r *recorder) { r.write(api.Call{Route: "/ports/80/", Omitted: true}) },
		"cannot repeat the call":        func(r *recorder) { r.write(api.Call{Method: "POST", Route: "/fork"}) },
		`the kind "future"`:             func(r *recorder) { r.add(api.Record{Kind: "future"}) },
		`the kind "command"`:            func(r *recorder) { r.add(api.Record{Kind: api.KindCommand}) },
		"lost with a node":              func(r *recorder) { r.step = 2; r.place() },
		"rolled back to step 0":         func(r *recorder) { r.write(api.Call{Method: "PUT", Route: "/files?path=a"}); r.place() },
		"fault of the platform": func(r *recorder) {
			r.add(api.Record{Kind: api.KindState, State: &api.StateChange{State: api.StateFailed, Fault: api.FaultPlatform}})
		},
	} {
		var r recorder
		r.place()
		record(&r)
		plan, err := replay.NewPlan(r.records, "")
		require.NoError(t, err)
		require.Equal(t, replay.OpStop, plan.Actions[0].Op, cause)
		require.Contains(t, plan.Actions[0].Cause, cause)
	}

	var r recorder
	r.place()
	r.command("a")
	_, err := replay.NewPlan(r.records[1:], "")
	require.ErrorContains(t, err, "lacks its start")
	_, err = replay.NewPlan(r.records, "snapshot")
	require.ErrorContains(t, err, "lacks the moment")
	r.records[0].Start.Request.Volumes = []api.VolumeMount{{Name: "v", Path: "/v"}}
	_, err = replay.NewPlan(r.records, "")
	require.ErrorContains(t, err, "writable volume")
}

func TestTextsDifferInAShortPrintableLine(t *testing.T) {
	piece := rapid.SampledFrom([]string{"a", "é", "\n", "\x1b[2J", "\xff", "\u202e", "\r", strings.Repeat("ü", 300)})
	text := rapid.Map(rapid.SliceOfN(piece, 0, 5), func(pieces []string) string { return strings.Join(pieces, "") })
	rapid.Check(t, func(t *rapid.T) {
		common := text.Draw(t, "common")
		a, b := common+text.Draw(t, "a"), common+text.Draw(t, "b")
		require.Empty(t, replay.Comparer{ExitCodesOnly: true}.Texts("out", a, b))
		found := replay.Comparer{}.Texts("out", a, b)
		require.Equal(t, a == b, len(found) == 0)
		for _, m := range found {
			line, lines := 0, strings.SplitAfter(b, "\n")
			for strings.SplitAfter(a, "\n")[line] == lines[line] {
				line++
			}
			require.Equal(t, fmt.Sprint("out, line ", line+1), m.In)
			require.NotEqual(t, m.Recorded, m.Replayed)
			shown := m.Recorded + m.Replayed
			require.True(t, utf8.ValidString(shown) && len(shown) < 2000)
			require.False(t, strings.ContainsFunc(shown, func(r rune) bool { return !unicode.IsGraphic(r) }), "%q", shown)
		}
	})
}

func TestResults(t *testing.T) {
	c := replay.Comparer{Ignore: []*regexp.Regexp{regexp.MustCompile(`\d+ms`)}}
	passed := &api.ExecResult{ExitCode: new(0), Stdout: "ok 1ms"}
	require.Empty(t, c.Results(passed, &api.ExecResult{ExitCode: new(0), Stdout: "b2sgMjJtcw==", Encoding: api.EncodingBase64}))
	require.Empty(t, c.Results(&api.ExecResult{TimedOut: true, Stdout: "1"}, &api.ExecResult{TimedOut: true, Stdout: "12"}))
	require.Equal(t, []replay.Mismatch{{In: "the end", Recorded: "exit code 0", Replayed: "timed out"}}, c.Results(passed, &api.ExecResult{TimedOut: true}))
}

func TestAPlanSkipsGradesAndMarksWhatFollowsOneInPlace(t *testing.T) {
	var r recorder
	step := func(id string) {
		r.command(id)
		r.result(id)
	}
	grade := api.Record{Kind: api.KindGrade, Grade: &api.Grade{}, Command: &api.ExecRequest{Program: api.Program{Command: "verify"}}}
	r.place()
	r.add(grade)
	step("a")
	grade.ID = "in-place"
	r.add(grade)
	step("b")
	r.add(api.Record{Kind: api.KindReset})
	r.step++
	step("c")
	r.add(api.Record{Kind: api.KindState, State: &api.StateChange{State: api.StateFailed, Fault: api.FaultGuest}})
	r.add(grade)

	plan, err := replay.NewPlan(r.records, "")
	require.NoError(t, err)
	require.Equal(t, 3, plan.Grades)
	var lines []string
	for _, a := range plan.Actions {
		lines = append(lines, fmt.Sprint(a.Op, " ", a.Graded))
	}
	require.Equal(t, []string{
		"launch false", "result false", "launch true", "result true", "reset false", "launch false", "result false", "break true",
	}, lines)
}
