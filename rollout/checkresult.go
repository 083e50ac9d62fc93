package rollout

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// Flaw is a reason not to train on a task.
type Flaw string

// The flaws.
const (
	FlawInvalidTask     Flaw = "invalid_task"
	FlawOracleFails     Flaw = "oracle_fails"
	FlawNothingEarns    Flaw = "nothing_earns"
	FlawUnstable        Flaw = "unstable"
	FlawShortcut        Flaw = "shortcut"
	FlawVerifierFooled  Flaw = "verifier_fooled"
	FlawAnswerInHistory Flaw = "answer_in_history"
	FlawAnswerInImage   Flaw = "answer_in_image"
)

// Flaws lists every flaw, in the order of a summary.
var Flaws = []Flaw{
	FlawInvalidTask, FlawOracleFails, FlawNothingEarns, FlawUnstable, FlawShortcut, FlawVerifierFooled,
	FlawAnswerInHistory, FlawAnswerInImage,
}

// Reason is a flaw that a check found, with its evidence.
type Reason struct {
	Flaw   Flaw   `json:"flaw"`
	Detail string `json:"detail"`
	// LeaseID is that of an episode that shows it.
	LeaseID string `json:"lease_id,omitempty"`
}

// Trial is one episode of a check.
type Trial struct {
	// Shortcut is the name of the shortcut that it took, if any. Earned says that it did better than doing nothing.
	Shortcut string  `json:"shortcut,omitempty"`
	Earned   bool    `json:"earned,omitempty"`
	Status   Status  `json:"status"`
	Reward   float64 `json:"reward"`
	// Error explains any status but StatusOK.
	Error    *string  `json:"error,omitempty"`
	SetAside []string `json:"set_aside,omitempty"`
	LeaseID  string   `json:"lease_id"`
}

func (t Trial) String() string {
	if t.Error != nil {
		return fmt.Sprintf("%v (%s: %s)", t.Reward, t.Status, *t.Error)
	}
	return fmt.Sprint(t.Reward)
}

// CheckResult is one line of a check's results file.
type CheckResult struct {
	Version int `json:"version"`
	ID      ID  `json:"id"`
	// Fit is nil if a fault of the platform kept the check from its end, which Error then explains.
	Fit     *bool    `json:"fit"`
	Reasons []Reason `json:"reasons"`
	// Notes says what could not be checked, and what was found that may be harmless.
	Notes []string `json:"notes"`
	Error *string  `json:"error"`
	// Oracle is empty for a task that has none.
	Oracle    []Trial `json:"oracle"`
	Nothing   []Trial `json:"nothing"`
	Shortcuts []Trial `json:"shortcuts"`
	// Line is where the task stood in its file.
	Line           int    `json:"line"`
	TemplateDigest string `json:"template_digest"`
	// CheckDigest names the task and how it was checked. A later run keeps the line if that is the same.
	CheckDigest string `json:"check_digest"`
}

// Name tells people which task the result is of.
func (r CheckResult) Name() string { return Outcome{ID: r.ID, Line: r.Line}.Name() }

// Has reports whether the flaw is among the reasons.
func (r CheckResult) Has(flaw Flaw) bool {
	return slices.ContainsFunc(r.Reasons, func(reason Reason) bool { return reason.Flaw == flaw })
}

// final is false for an invalid task too, since the cure for that may be another pool or a template that now exists.
func (r CheckResult) final() bool { return r.Fit != nil && !r.Has(FlawInvalidTask) }

func (r *CheckResult) add(flaw Flaw, lease, format string, args ...any) {
	r.Reasons = append(r.Reasons, Reason{Flaw: flaw, Detail: fmt.Sprintf(format, args...), LeaseID: lease})
}

// verdict says in a few words how the check ended.
func (r CheckResult) verdict() string {
	switch {
	case r.Fit == nil:
		return "not checked: " + *r.Error
	case *r.Fit:
		return "fit"
	}
	var flaws []string
	for _, reason := range r.Reasons {
		flaws = append(flaws, string(reason.Flaw))
	}
	return "unfit: " + strings.Join(slices.Compact(flaws), ", ")
}

// judgeRewards adds the flaws that the oracle and doing nothing show, for rewards from least to most.
func (r *CheckResult) judgeRewards(least, most float64) {
	if len(r.Oracle) > 0 {
		// An oracle that fails only now and then is a matter of stability.
		if best := slices.MaxFunc(r.Oracle, byReward); best.Reward < most {
			r.add(FlawOracleFails, best.LeaseID, "the oracle scores %v, not %v", best, most)
		}
	}
	if best := slices.MaxFunc(r.Nothing, byReward); best.Reward > max(least, 0) {
		r.add(FlawNothingEarns, best.LeaseID, "doing nothing scores %v", best)
	}
	r.judgeStability("the oracle", r.Oracle)
	r.judgeStability("doing nothing", r.Nothing)
}

func (r *CheckResult) judgeStability(who string, trials []Trial) {
	if len(trials) == 0 {
		return
	}
	if worst, best := slices.MinFunc(trials, byReward), slices.MaxFunc(trials, byReward); worst.Reward != best.Reward {
		r.add(FlawUnstable, worst.LeaseID, "%s scores from %v to %v", who, worst, best)
	}
}

func byReward(a, b Trial) int { return cmp.Compare(a.Reward, b.Reward) }

// storedCheck is a line that an earlier check wrote.
type storedCheck struct {
	CheckResult
	position
}

func parseCheck(line []byte, at position) (storedCheck, error) {
	s := storedCheck{position: at}
	err := json.Unmarshal(line, &s.CheckResult)
	switch {
	case s.Version > resultVersion && s.CheckDigest != "":
		return s, errNewerResult
	case err != nil, s.CheckDigest == "":
		return s, errNoResult
	default:
		return s, nil
	}
}

// CheckSummary counts the tasks of a check.
type CheckSummary struct {
	Tasks int `json:"tasks"`
	Fit   int `json:"fit"`
	Unfit int `json:"unfit"`
	// Unchecked counts the tasks that met a fault of the platform, and those that the run did not get to.
	Unchecked int `json:"unchecked"`
	// Flaws counts the tasks that have each flaw, and Shortcuts those on which each shortcut earns a reward.
	Flaws     map[Flaw]int   `json:"flaws"`
	Shortcuts map[string]int `json:"shortcuts"`
	// NoOracle counts the tasks that were checked and have no oracle, so that nothing shows that they can be solved.
	NoOracle int `json:"no_oracle"`
	// Resumed counts the results of earlier runs, and Episodes the episodes behind all results.
	Resumed   int   `json:"resumed"`
	Episodes  int   `json:"episodes"`
	ElapsedMS int64 `json:"elapsed_ms"`
	// Results is in the order of the tasks.
	Results []CheckResult `json:"-"`
}

// summarizeChecks takes nil for a task that has no result.
func summarizeChecks(results []*CheckResult) *CheckSummary {
	s := &CheckSummary{Tasks: len(results), Flaws: map[Flaw]int{}, Shortcuts: map[string]int{}}
	for _, r := range results {
		if r != nil {
			s.count(*r)
		}
	}
	s.Unchecked = s.Tasks - s.Fit - s.Unfit
	return s
}

func (s *CheckSummary) count(r CheckResult) {
	s.Results = append(s.Results, r)
	s.Episodes += len(r.Oracle) + len(r.Nothing) + len(r.Shortcuts)
	switch {
	case r.Fit == nil:
		return
	case *r.Fit:
		s.Fit++
	default:
		s.Unfit++
	}
	if r.final() && len(r.Oracle) == 0 {
		s.NoOracle++
	}
	for _, flaw := range Flaws {
		if r.Has(flaw) {
			s.Flaws[flaw]++
		}
	}
	for _, trial := range r.Shortcuts {
		if trial.Earned {
			s.Shortcuts[trial.Shortcut]++
		}
	}
}
