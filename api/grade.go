package api

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// VerifierDir is where a verifier may leave reward.txt or reward.json, and its logs. It starts empty.
const VerifierDir = "/logs/verifier"

// Limits of a grade.
const (
	// MaxGradeBytes bounds the request's JSON, and MaxTestBytes what its archives unpack to.
	MaxGradeBytes = 256 << 20
	MaxTestBytes  = 1 << 30
	// MaxGrades is how many grades one lease may have under way, and how many it remembers for a repeat.
	MaxGrades    = 16
	MaxCases     = 10_000
	MaxMayChange = 100_000
	// MaxLogBytes bounds each of a Grade's Logs, and MaxLogsBytes all of them.
	MaxLogBytes  = 1 << 20
	MaxLogsBytes = 8 << 20
	// MaxSetAside is how many paths a Grade lists.
	MaxSetAside = 10_000
	// CaseOutputBytes is how much of each stream a CaseResult shows.
	CaseOutputBytes = 1 << 10
	// DefaultCaseTimeout is for a case that has no time limit, in a request that has none either.
	DefaultCaseTimeout = 10 * time.Second
)

// GradeRequest describes a task's verifier. Exactly one of Verify and Run is set.
type GradeRequest struct {
	// Cwd is where the verifier runs, and where relative paths start.
	Cwd string `json:"cwd,omitempty"`
	// Files is what the task wrote before the steps, so that a run without steps can start as the episode did.
	// A grade does not write them into the episode.
	Files map[string]string `json:"files,omitempty"`

	// Verify is the shell command that grades.
	Verify string `json:"verify,omitempty"`
	// Run is a shell command that is run once for each of Cases.
	Run   string `json:"run,omitempty"`
	Cases []Case `json:"cases,omitempty"`

	// VerifyFiles and VerifyArchives are the hidden tests. A file that starts with #! is executable.
	VerifyFiles    map[string]string `json:"verify_files,omitempty"`
	VerifyArchives []Archive         `json:"verify_archives,omitempty"`
	// VerifyUser owns VerifyFiles, and runs Verify or Run.
	VerifyUser string            `json:"verify_user,omitempty"`
	VerifyEnv  map[string]string `json:"verify_env,omitempty"`
	// VerifyEgress is the verifier's network, within the pool's. Without it, the verifier has the lease's.
	VerifyEgress         *Egress  `json:"verify_egress,omitempty"`
	VerifyTimeoutSeconds *float64 `json:"verify_timeout_seconds,omitempty"`
	// KeepProcesses lets the episode's processes run beside the verifier.
	KeepProcesses bool `json:"keep_processes,omitempty"`

	// RewardRange is the least and the greatest reward, by default -1 and 1.
	RewardRange []float64 `json:"reward_range,omitempty"`
	// RewardKey names the member of reward.json that is the reward. The default is "reward", or else the only one.
	RewardKey string `json:"reward_key,omitempty"`
	// RequireRewardFile says that the exit code 0 earns nothing by itself, as in Harbor's tasks.
	RequireRewardFile bool `json:"require_reward_file,omitempty"`
	// MayChange lists the files and directories among the verifier's tools that an honest solution changes.
	// With "/" the episode is trusted wholly.
	MayChange []string `json:"may_change,omitempty"`

	// InPlace grades in the lease's own sandbox, and not in a copy. That is quicker, and also works for a sandbox
	// that cannot be copied. The sandbox then has the hidden tests, so no step may follow before a reset.
	InPlace bool `json:"in_place,omitempty"`
}

// Case is one test of a program by its input and output.
type Case struct {
	Stdin string `json:"stdin,omitempty"`
	// Stdout is required, and never enters a sandbox. White space at the end of a line, or of the whole, does not count.
	Stdout *string `json:"stdout,omitempty"`
	// TimeoutSeconds defaults to the request's VerifyTimeoutSeconds, and then to DefaultCaseTimeout.
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty"`
}

// Archive is a directory of hidden tests. Root owns its files.
type Archive struct {
	Path string `json:"path"`
	// TarGz is a tar, compressed with gzip.
	TarGz []byte `json:"tar_gz"`
}

// GradeStatus says how a grade ended.
type GradeStatus string

// The statuses. GradeOK has the verifier's reward, the last two have none, and the others have the reward 0.
const (
	GradeOK               GradeStatus = "ok"
	GradeVerifyTimeout    GradeStatus = "verify_timeout"
	GradeSandboxBroken    GradeStatus = "sandbox_broken"
	GradeInvalidReward    GradeStatus = "invalid_reward"
	GradeRewardOutOfRange GradeStatus = "reward_out_of_range"
	// GradeTestsNotRun says that the verifier gave a reward though its tests did not run as they were meant to.
	GradeTestsNotRun GradeStatus = "tests_not_run"
	// GradeTampered says that the verifier's tools or tests were changed while it ran.
	GradeTampered      GradeStatus = "tampered"
	GradeInvalidTask   GradeStatus = "invalid_task"
	GradePlatformFault GradeStatus = "platform_fault"
)

// Final reports whether the status has a reward.
func (s GradeStatus) Final() bool { return s != GradeInvalidTask && s != GradePlatformFault }

// Grade is the judgment of a sandbox at one moment.
type Grade struct {
	Status GradeStatus `json:"status"`
	Reward *float64    `json:"reward"`
	// Rewards has every number in reward.json.
	Rewards map[string]float64 `json:"rewards,omitempty"`
	// Error explains any status but GradeOK.
	Error *string `json:"error"`
	// Verify is nil if the verifier did not run to an end, and for a request with cases.
	Verify *ExecResult  `json:"verify"`
	Cases  []CaseResult `json:"cases,omitempty"`
	// Logs has the small files of VerifierDir as text, by their paths from there.
	Logs map[string]string `json:"logs,omitempty"`
	// SetAside lists the paths at which the verifier was not shown the episode's changes.
	SetAside []string `json:"set_aside"`
}

// Ungraded returns the Grade of any status but GradeOK.
func Ungraded(status GradeStatus, why error) Grade {
	g := Grade{Status: status, Error: new(why.Error()), SetAside: []string{}}
	if status.Final() {
		g.Reward = new(0.0)
	}
	return g
}

// CaseResult is how the program did on one Case.
type CaseResult struct {
	// Passed says that the program exited with 0 in time, and wrote what was expected.
	Passed bool `json:"passed"`
	// ExitCode is nil after a timeout.
	ExitCode   *int   `json:"exit_code"`
	TimedOut   bool   `json:"timed_out"`
	Stdout     string `json:"stdout"`
	Stderr     string `json:"stderr"`
	DurationMS int64  `json:"duration_ms"`
}

// Grade runs a verifier on a lease as it is now. A sandbox that the guest broke, a broken task and a fault of the
// platform are each a status of the Grade. An error means that the request was refused, or did not get through.
func (c *Client) Grade(ctx context.Context, lease string, req GradeRequest) (Grade, error) {
	return fetch[Grade](ctx, c, to(routes.GradeLease, lease).withJSON(req))
}

// Rewards returns the least and the greatest reward of a valid request.
func (r GradeRequest) Rewards() (least, most float64) {
	if r.RewardRange == nil {
		return -1, 1
	}
	return r.RewardRange[0], r.RewardRange[1]
}

// Validate returns an *Error that names the first bad field.
func (r GradeRequest) Validate() error {
	if r.VerifyEgress != nil {
		if err := r.VerifyEgress.Validate(); err != nil {
			return Errorf(CodeInvalid, "verify_egress: %v", err)
		}
	}
	if err := checkEnv(r.VerifyEnv); err != nil {
		return Errorf(CodeOf(err), "verify_%v", err)
	}
	return cmp.Or(
		r.checkVerifier(),
		r.checkCases(),
		r.checkRewardRange(),
		r.checkMayChange(),
		r.checkArchives(),
		checkText("cwd", r.Cwd, MaxPathBytes),
		checkText("verify_user", r.VerifyUser, maxUserBytes),
		checkSeconds("verify_timeout_seconds", r.VerifyTimeoutSeconds, minPeriod, MaxTimeout),
		r.checkFiles("files", r.Files, false),
		r.checkFiles("verify_files", r.VerifyFiles, true),
	)
}

func (r GradeRequest) checkVerifier() error {
	verify, run := strings.TrimSpace(r.Verify) != "", strings.TrimSpace(r.Run) != ""
	switch {
	case verify && run:
		return Errorf(CodeInvalid, "give verify or run, not both")
	case !verify && !run:
		return Errorf(CodeInvalid, "give verify (the command that grades), or run with cases")
	case run && len(r.Cases) == 0:
		return Errorf(CodeInvalid, "run needs at least one of cases")
	case verify && len(r.Cases) > 0:
		return Errorf(CodeInvalid, "cases go with run, not with verify")
	}
	return cmp.Or(checkText("verify", r.Verify, MaxCommandBytes), checkText("run", r.Run, MaxCommandBytes))
}

func (r GradeRequest) checkCases() error {
	if len(r.Cases) > MaxCases {
		return Errorf(CodeTooLarge, "cases has %d entries; the limit is %d", len(r.Cases), MaxCases)
	}
	for i, c := range r.Cases {
		if c.Stdout == nil {
			return Errorf(CodeInvalid, `cases[%d].stdout is required; "" expects no output`, i)
		}
		if err := checkSeconds(fmt.Sprintf("cases[%d].timeout_seconds", i), c.TimeoutSeconds, minPeriod, MaxTimeout); err != nil {
			return err
		}
	}
	return nil
}

func (r GradeRequest) checkRewardRange() error {
	bounds := r.RewardRange
	if bounds != nil && (len(bounds) != 2 || math.IsNaN(bounds[0]+bounds[1]) || bounds[0] >= bounds[1]) {
		return Errorf(CodeInvalid, "reward_range must be the least reward and a greater one, such as [0, 100]")
	}
	return nil
}

func (r GradeRequest) checkMayChange() error {
	if len(r.MayChange) > MaxMayChange {
		return Errorf(CodeTooLarge, "may_change has %d entries; the limit is %d, so name their directories", len(r.MayChange), MaxMayChange)
	}
	for i, name := range r.MayChange {
		if err := CheckPath(fmt.Sprintf("may_change[%d]", i), name); err != nil {
			return err
		}
	}
	return nil
}

func (r GradeRequest) checkArchives() error {
	for i, archive := range r.VerifyArchives {
		field := fmt.Sprintf("verify_archives[%d].path", i)
		if err := CheckPath(field, archive.Path); err != nil {
			return err
		}
		if dir := r.resolve(archive.Path); dir == "/" || overlapsVerifierDir(dir) {
			return Errorf(CodeInvalid, "%s must be a directory for the tests alone, such as /tests, not %q", field, archive.Path)
		}
	}
	return nil
}

func overlapsVerifierDir(name string) bool {
	return name == path.Dir(VerifierDir) || strings.HasPrefix(name+"/", VerifierDir+"/")
}

// resolve leaves a name relative if the directory is left to the template.
func (r GradeRequest) resolve(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(r.Cwd, name)
}

func (r GradeRequest) checkFiles(field string, files map[string]string, hidden bool) error {
	names := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		target := r.resolve(name)
		if base := name[strings.LastIndex(name, "/")+1:]; base == "" || base == "." || base == ".." {
			return Errorf(CodeInvalid, "%s: %q is not the path of a file", field, name)
		}
		if err := CheckPath(field+": a path", target); err != nil {
			return err
		}
		if other, taken := names[target]; taken {
			return Errorf(CodeInvalid, "%s: %q and %q are the same file", field, other, name)
		}
		if hidden && overlapsVerifierDir(target) {
			return Errorf(CodeInvalid, "%s: %q cannot be kept, since %s is emptied before grading", field, name, VerifierDir)
		}
		names[target] = name
	}
	// A hidden file replaces whatever is at its path, and so would take others with it unnoticed.
	for _, target := range slices.Sorted(maps.Keys(names)) {
		for dir := path.Dir(target); dir != "/" && dir != "."; dir = path.Dir(dir) {
			if other, taken := names[dir]; taken {
				return Errorf(CodeInvalid, "%s: %q is a file, so %q cannot lie under it", field, other, names[target])
			}
		}
	}
	return nil
}
