package rollout

import (
	"fmt"

	"github.com/paddock-rl/paddock/api"
)

// Status says how an episode ended. If it is Final, the episode was played out; a later run does the others again.
type Status = api.GradeStatus

// The statuses. StatusOK has the verifier's reward, the last two have none, and the others have the reward 0.
const (
	StatusOK               = api.GradeOK
	StatusVerifyTimeout    = api.GradeVerifyTimeout
	StatusSandboxBroken    = api.GradeSandboxBroken
	StatusInvalidReward    = api.GradeInvalidReward
	StatusRewardOutOfRange = api.GradeRewardOutOfRange
	StatusTestsNotRun      = api.GradeTestsNotRun
	StatusTampered         = api.GradeTampered
	StatusInvalidTask      = api.GradeInvalidTask
	StatusPlatformFault    = api.GradePlatformFault
)

// Statuses lists every status, in the order of a summary.
var Statuses = []Status{
	StatusOK, StatusVerifyTimeout, StatusSandboxBroken, StatusInvalidReward, StatusRewardOutOfRange,
	StatusTestsNotRun, StatusTampered, StatusInvalidTask, StatusPlatformFault,
}

// resultVersion is that of a line of a results file.
const resultVersion = 1

// Outcome is a result without its transcript.
type Outcome struct {
	ID ID `json:"id"`
	// Sample counts a task's episodes from 0.
	Sample int      `json:"sample"`
	Status Status   `json:"status"`
	Reward *float64 `json:"reward"`
	// Error explains any status but StatusOK.
	Error *string `json:"error"`
	// Attempts is 1 plus the retries after faults of the platform, or 0 for a line that is no task.
	Attempts int `json:"attempts"`
	// DurationMS is the last attempt's time from the grant of its lease to its reward.
	DurationMS int64 `json:"duration_ms"`
	// WaitMS is the time spent getting leases.
	WaitMS int64 `json:"wait_ms"`
	// Line is where the task stood in its file.
	Line int `json:"line"`
	// Shortfall says what a Harbor task asked for and, under Config.BestEffort, went without.
	Shortfall string `json:"shortfall,omitempty"`
	// Snapshot is the sandbox of a failed episode as its steps left it, if Config.KeepFailed is set.
	// SnapshotError says why such an episode has none.
	Snapshot      string `json:"snapshot,omitempty"`
	SnapshotError string `json:"snapshot_error,omitempty"`
	// LeaseID is that of the last attempt.
	LeaseID string `json:"lease_id"`

	// setAside says that the result's SetAside is not empty. The list itself may be too long to keep for each episode.
	setAside bool
}

// Name tells people which task the outcome is of.
func (o Outcome) Name() string {
	if o.ID == (ID{}) {
		return fmt.Sprintf("(line %d)", o.Line)
	}
	return o.ID.String()
}

// Result is one line of a results file. Its transcript is that of the last attempt.
type Result struct {
	Version int `json:"version"`
	Outcome
	TemplateDigest string           `json:"template_digest"`
	TaskDigest     string           `json:"task_digest"`
	Steps          []api.ExecResult `json:"steps"`
	Verify         *api.ExecResult  `json:"verify"`
	// Rewards, Cases, Logs and SetAside are those of the episode's Grade.
	Rewards  map[string]float64 `json:"rewards,omitempty"`
	Cases    []api.CaseResult   `json:"cases,omitempty"`
	Logs     map[string]string  `json:"logs,omitempty"`
	SetAside []string           `json:"set_aside"`
	// StepGrades has an entry for each of Steps, if the task has VerifyEachStep and the episode was played out.
	StepGrades []Grade `json:"step_grades,omitempty"`
	// HarborSteps has an entry for each step that ran of a Harbor task with [[steps]], if the episode was played out.
	HarborSteps []HarborStep `json:"harbor_steps,omitempty"`

	// stages has the grade of each stage that the last attempt began.
	stages []Grade
}

// HarborStep is how an episode did on one of a Harbor task's [[steps]].
type HarborStep struct {
	Name string `json:"name"`
	// Steps counts its commands. They follow those of the entry before in Result.Steps.
	Steps int `json:"steps"`
	Grade
}

// Grade is the judgment of a sandbox at one moment.
type Grade = api.Grade

// verdict is how one attempt ended.
type verdict struct {
	Grade
	// err is the failure behind a status that the node did not give.
	err error
}

func ungraded(status Status, err error) verdict {
	return verdict{Grade: api.Ungraded(status, err), err: err}
}

// failed reports whether v has a reward, and that is not above 0.
func (v verdict) failed() bool { return v.Reward != nil && *v.Reward <= 0 }

func (r *Result) record(g Grade) {
	r.Status, r.Reward, r.Error = g.Status, g.Reward, g.Error
	r.Verify, r.Rewards, r.Cases, r.Logs = g.Verify, g.Rewards, g.Cases, g.Logs
	r.SetAside, r.setAside = append([]string{}, g.SetAside...), len(g.SetAside) > 0
}
