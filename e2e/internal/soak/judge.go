package soak

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/rollout"
)

const (
	// nearFault is how long before an episode a fault may have ended, and still be listed with it.
	nearFault = 15 * time.Second
	stamp     = "15:04:05.000"
)

var (
	// causeCodes matches the reasons for which a lease is lost, and the codes of its disturbed list.
	causeCodes = regexp.MustCompile(`\b([a-z]+(_[a-z]+)+|drained|expired|oom)\b`)
	// particulars are the ids, addresses and numbers in a message.
	particulars = regexp.MustCompile(`\S*\d\S*|\b[a-z]{20}\b`)
)

// judge counts an episode, and records all that is wrong with it.
func (r *run) judge(p *play) error {
	got := p.result
	own := countOf(rollout.Grade{Status: got.Status, Reward: got.Reward}, p.reward)
	var steps Count
	var wrongs []string
	if own.Wrong > 0 {
		wrongs = append(wrongs, fmt.Sprintf("its reward is %v, and it got %s", p.reward, describe(got.Status, got.Reward)))
	}
	for i, grade := range got.StepGrades {
		count := countOf(grade, p.steps[i].reward)
		steps = steps.plus(count)
		if count.Wrong > 0 {
			wrongs = append(wrongs, fmt.Sprintf("the reward of step %d is %v, and it got %s", i, p.steps[i].reward, describe(grade.Status, grade.Reward)))
		}
	}
	if own.Null == 0 {
		wrongs = append(wrongs, p.wrongResults()...)
	}
	r.journal.note(func(report *Report) { report.count(p, own, steps) })
	if own.Null+steps.Null > 0 {
		r.journal.say("No reward, for the episode or a step:\n%s", r.explain(p))
	}
	if len(wrongs) == 0 {
		return nil
	}
	text := r.explain(p)
	r.journal.fail("episode %s: %s", p.id, strings.Join(wrongs, "; "))
	r.journal.log.Print(text)
	return os.WriteFile(filepath.Join(r.Dir, "wrong-"+p.id+".txt"), []byte(text), 0o600)
}

// countOf takes only the platform's fault for a null. No episode is invalid, so one that is called so is wrong.
func countOf(grade rollout.Grade, reward float64) Count {
	switch {
	case grade.Status == rollout.StatusPlatformFault && grade.Reward == nil:
		return Count{All: 1, Null: 1}
	case grade.Reward == nil || *grade.Reward != reward:
		return Count{All: 1, Wrong: 1}
	default:
		return Count{All: 1}
	}
}

func describe(status rollout.Status, reward *float64) string {
	if reward == nil {
		return fmt.Sprintf("null (%s)", status)
	}
	return fmt.Sprintf("%v (%s)", *reward, status)
}

// wrongResults looks at all but the rewards. A policy reads its results, and a 0 can be right by accident.
func (p *play) wrongResults() (wrongs []string) {
	got := p.result
	if got.Status != p.status {
		wrongs = append(wrongs, fmt.Sprintf("its status is %s, not %s", got.Status, p.status))
	}
	ended := len(p.steps)
	if p.status == rollout.StatusSandboxBroken {
		ended-- // the last step has no result to speak of
	}
	if len(got.Steps) < ended {
		wrongs = append(wrongs, fmt.Sprintf("%d steps have a result, not %d", len(got.Steps), ended))
	}
	if p.fields["verify_each_step"] == true && len(got.StepGrades) != ended {
		wrongs = append(wrongs, fmt.Sprintf("%d steps have a grade, not %d", len(got.StepGrades), ended))
	}
	for i, result := range got.Steps[:min(ended, len(got.Steps))] {
		switch want := p.steps[i].output; {
		case result.TimedOut != (want == ""):
			wrongs = append(wrongs, fmt.Sprintf("step %d has timed_out %v", i, result.TimedOut))
		case result.Stdout != want:
			wrongs = append(wrongs, fmt.Sprintf("step %d printed %q, not %q", i, result.Stdout, want))
		}
	}
	return wrongs
}

// explain has the episode, its results and its leases, and the faults that were near it in time.
func (r *run) explain(p *play) string {
	var text strings.Builder
	row := func(name, format string, args ...any) {
		fmt.Fprintf(&text, "    %-7s %s\n", name, strings.TrimSpace(fmt.Sprintf(format, args...)))
	}
	row("Episode", "%s, from %s to %s", p.id, p.began.Format(stamp), time.Now().Format(stamp))
	row("Task", "%s", p.line())
	for i, s := range p.steps {
		row("Step", "%d is worth %v, and a pause of %.1f s follows it", i, s.reward, s.pause.Seconds())
	}
	for _, lease := range r.recorder.grantsOf(p.id) {
		row("Lease", "%s on %s at %s", lease.ID, lease.node, lease.Grant.Return.Format(stamp))
	}
	for _, retry := range p.retried {
		row("Retry", "at %s: %s", retry.at.Format(stamp), retry.why)
	}
	row("Result", "%s", jsonLine(p.result))
	if why := r.journal.excuseOf(p.id); why != "" {
		row("Harm", "%s", why)
	}
	for _, s := range r.journal.faultsSince(p.began.Add(-nearFault)) {
		row("Fault", "%s", s)
	}
	return text.String()
}

// causeOf shortens the reason for a retry to what it has in common with others.
func causeOf(why string) string {
	if strings.Contains(why, "had no room") {
		return "no free slot"
	}
	if codes := causeCodes.FindAllString(why, -1); codes != nil {
		return strings.Join(slices.Compact(slices.Sorted(slices.Values(codes))), " and ")
	}
	return fmt.Sprintf("%.100s", particulars.ReplaceAllString(why, "…"))
}
