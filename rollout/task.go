// Package rollout runs batches of episodes: it reads tasks, runs each in a lease of its own, grades
// it, and keeps the results in a file from which a later run can go on.
//
// One rule governs it: a fault of the platform is never a reward, and a policy never escapes a 0 by
// breaking its sandbox. blame.go applies it.
package rollout

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// Task is one line of a task file. Every field must be omitempty or required, so that a new one leaves digests as they were.
type Task struct {
	ID       ID                `json:"id" want:"a string or a number"`
	Pool     string            `json:"pool,omitempty"`
	Template string            `json:"template,omitempty"`
	Image    string            `json:"image,omitempty"`
	Env      map[string]string `json:"env,omitempty"`
	Egress   *api.Egress       `json:"egress,omitempty" want:"like {\"allow\": [\"pypi.org\"]}"`
	// Cwd is where commands run, and where relative paths start.
	Cwd string `json:"cwd,omitempty"`

	// User owns Files and runs Steps.
	User           string            `json:"user,omitempty"`
	Files          map[string]string `json:"files,omitempty"`
	Steps          []string          `json:"steps,omitempty"`
	TimeoutSeconds *float64          `json:"timeout_seconds,omitempty"`
	KeepProcesses  bool              `json:"keep_processes,omitempty"`
	// HarborSteps has commands for the [[steps]] of a Harbor task, by name. One that it leaves out runs Steps.
	HarborSteps map[string][]string `json:"harbor_steps,omitempty"`

	// The fields for grading are those of api.GradeRequest.
	VerifyUser           string            `json:"verify_user,omitempty"`
	VerifyFiles          map[string]string `json:"verify_files,omitempty"`
	VerifyEgress         *api.Egress       `json:"verify_egress,omitempty" want:"like {\"allow\": [\"pypi.org\"]}"`
	Verify               string            `json:"verify,omitempty"`
	VerifyTimeoutSeconds *float64          `json:"verify_timeout_seconds,omitempty"`
	VerifyEnv            map[string]string `json:"verify_env,omitempty"`
	Run                  string            `json:"run,omitempty"`
	Cases                []api.Case        `json:"cases,omitempty" want:"like [{\"stdin\": \"2\", \"stdout\": \"4\"}]"`
	RewardRange          []float64         `json:"reward_range,omitempty" want:"like [0, 100]"`
	RewardKey            string            `json:"reward_key,omitempty"`
	RequireRewardFile    bool              `json:"require_reward_file,omitempty"`
	MayChange            []string          `json:"may_change,omitempty"`
	// VerifyInFork grades a copy of the sandbox. VerifyEachStep does that after every step.
	VerifyInFork   bool `json:"verify_in_fork,omitempty"`
	VerifyEachStep bool `json:"verify_each_step,omitempty"`

	// Line is where the task stands in its file. It is 0 for a directory.
	Line int `json:"-"`
	// Err says why the line is no task. ID is then set only if it could be read and is not taken.
	Err error `json:"-"`

	// harbor is set for a task that comes from a directory, and solutions, one for each stage, if its steps are the oracle's.
	harbor    *harbor.Task
	solutions []harbor.Tree
	// guarded grades the oracle's steps as a policy's are graded.
	guarded bool
	// placed is the pool that was chosen for such a task, and shortfall what that lacks of its needs.
	placed, shortfall string
}

// ID names a task. It is a string or a number, and is written back as whichever it was.
// The zero ID stands for a line whose id is unusable, and is written as null.
type ID struct {
	text   string
	number bool
}

// String returns the id without quotes. Two ids with the same String name the same task.
func (id ID) String() string { return id.text }

// MarshalJSON implements json.Marshaler.
func (id ID) MarshalJSON() ([]byte, error) {
	switch {
	case id.text == "":
		return []byte("null"), nil
	case id.number:
		return []byte(id.text), nil
	default:
		return json.Marshal(id.text)
	}
}

// UnmarshalJSON implements json.Unmarshaler.
func (id *ID) UnmarshalJSON(data []byte) error {
	*id = ID{}
	if json.Unmarshal(data, &id.text) == nil {
		return nil
	}
	var number json.Number
	err := json.Unmarshal(data, &number)
	*id = ID{text: number.String(), number: err == nil}
	return err
}

// digest names the task's content, however it was spelled.
func (t *Task) digest() string {
	text, _ := json.Marshal(t) // it came from JSON
	if t.harbor != nil {
		text = append(text, t.harbor.Digest...)
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:8])
}

func (t *Task) forks() bool { return t.VerifyInFork || t.VerifyEachStep }

func (t *Task) leaseRequest() api.LeaseRequest {
	req := api.LeaseRequest{Pool: cmp.Or(t.placed, t.Pool), Template: t.Template, Image: t.Image, Env: t.Env, Egress: t.Egress}
	if t.harbor != nil {
		req.Env = maps.Clone(t.harbor.Env)
		maps.Copy(req.Env, t.Env)
	}
	return req
}

// locate says in err which line it is about.
func (t *Task) locate(err error) error {
	if t.Line == 0 {
		return err
	}
	return fmt.Errorf("line %d: %w", t.Line, err)
}

func (t *Task) gradeRequest() api.GradeRequest {
	return api.GradeRequest{
		Cwd: t.Cwd, Files: t.Files, KeepProcesses: t.KeepProcesses,
		Verify: t.Verify, Run: t.Run, Cases: t.Cases,
		VerifyFiles: t.VerifyFiles, VerifyUser: t.VerifyUser, VerifyEnv: t.VerifyEnv,
		VerifyEgress: t.VerifyEgress, VerifyTimeoutSeconds: t.VerifyTimeoutSeconds,
		RewardRange: t.RewardRange, RewardKey: t.RewardKey, RequireRewardFile: t.RequireRewardFile, MayChange: t.MayChange,
	}
}

// resolve returns the path in the sandbox of one of the task's files.
func (t *Task) resolve(name string) string { return resolve(t.Cwd, name) }

func resolve(cwd, name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(cwd, name)
}

// check finds everything in a task that the API would refuse. If the refusal came during the episode,
// it could be blamed on the steps. The steps themselves are the policy's, so none of them makes a task invalid.
func (t *Task) check() error {
	if t.ID == (ID{}) {
		return errors.New(`field "id" is missing or empty`)
	}
	return t.checkContent()
}

func (t *Task) checkContent() error {
	if strings.TrimSpace(t.Verify+t.Run) == "" {
		return errors.New(`field "verify" is missing or empty, and so is "run"`)
	}
	type field struct {
		name string
		err  error
	}
	idle := api.Program{Command: idleCommand}
	fields := []field{
		{"pool", api.LeaseRequest{Pool: t.Pool}.Validate()},
		{"template", api.LeaseRequest{Template: t.Template}.Validate()},
		{"image", api.LeaseRequest{Template: t.Template, Image: t.Image}.Validate()},
		{"env", api.LeaseRequest{Env: t.leaseRequest().Env}.Validate()},
		{"cwd", api.ExecRequest{Program: api.Program{Command: idleCommand, Cwd: t.Cwd}}.Validate()},
		{"user", api.ExecRequest{Program: api.Program{Command: idleCommand, User: t.User}}.Validate()},
		{"timeout_seconds", api.ExecRequest{Program: idle, TimeoutSeconds: t.TimeoutSeconds}.Validate()},
		{"egress", checkEgress(t.Egress)},
		{"verify_egress", checkEgress(t.VerifyEgress)},
	}
	for _, f := range fields {
		if f.err != nil {
			return fmt.Errorf("field %q: %w", f.name, f.err)
		}
	}
	return cmp.Or(t.checkStages(), t.gradeRequest().Validate()) // their errors name their fields
}

func checkEgress(egress *api.Egress) error {
	if egress == nil {
		return nil
	}
	if egress.Allow == nil {
		return errors.New(`"allow" is missing: write {"allow": []} for no network`)
	}
	_, err := allow.Parse(egress.Allow)
	return err
}
