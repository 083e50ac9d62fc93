package rollout

import (
	"fmt"

	"github.com/paddock-rl/paddock/api"
)

// Status says how an episode ended.
type Status string

// The statuses. The first three have a reward, which is 0 unless the status is StatusOK.
const (
	StatusOK            Status = "ok"
	StatusVerifyTimeout Status = "verify_timeout"
	StatusSandboxBroken Status = "sandbox_broken"
	StatusInvalidReward Status = "invalid_reward"
	StatusInvalidTask   Status = "invalid_task"
	StatusPlatformFault Status = "platform_fault"
)

// Statuses lists every status, in the order of a summary.
var Statuses = []Status{
	StatusOK, StatusVerifyTimeout, StatusSandboxBroken, StatusInvalidReward, StatusInvalidTask, StatusPlatformFault,
}

// Final reports whether the episode was played out. A later run does the others again.
func (s Status) Final() bool { return s != StatusInvalidTask && s != StatusPlatformFault }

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
}

// Name tells people which task the outcome is of.
func (o Outcome) Name() string {
	if o.ID == (ID{}) {
		return fmt.Sprintf("(line %d)", o.Line)
	}
	return o.ID.String()
}

// Result is one line of a results file. Steps and Verify are those of the last attempt.
type Result struct {
	Version int `json:"version"`
	Outcome
	TemplateDigest string           `json:"template_digest"`
	TaskDigest     string           `json:"task_digest"`
	Steps          []api.ExecResult `json:"steps"`
	Verify         *api.ExecResult  `json:"verify"`
	// VerifyLeaseID is the fork that Verify ran in, if it ran in one.
	VerifyLeaseID string `json:"verify_lease_id,omitempty"`
	// StepGrades has an entry for each of Steps, if the task has VerifyEachStep and the episode was played out.
	StepGrades []Grade `json:"step_grades,omitempty"`
}

// Grade is the judgement of a sandbox at one moment. Its fields are as in a Result.
type Grade struct {
	Status Status          `json:"status"`
	Reward *float64        `json:"reward"`
	Error  *string         `json:"error"`
	Verify *api.ExecResult `json:"verify"`
}

// verdict is how one attempt ended.
type verdict struct {
	status Status
	// reward counts only with StatusOK.
	reward float64
	err    error
}

// grade is the one place where a status gets its reward.
func (v verdict) grade(verify *api.ExecResult) Grade {
	g := Grade{Status: v.status, Verify: verify}
	switch v.status {
	case StatusOK:
		g.Reward = &v.reward
	case StatusVerifyTimeout, StatusSandboxBroken:
		g.Reward = new(0.0)
	default:
	}
	if v.err != nil {
		g.Error = new(v.err.Error())
	}
	return g
}

// failed reports whether v has a reward, and that is not above 0.
func (v verdict) failed() bool {
	reward := v.grade(nil).Reward
	return reward != nil && *reward <= 0
}

func (o *Outcome) record(v verdict) {
	g := v.grade(nil)
	o.Status, o.Reward, o.Error = g.Status, g.Reward, g.Error
}
