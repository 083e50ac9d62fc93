package grading

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"sync/atomic"

	"github.com/paddock-rl/paddock/internal/grading/guard"
	"github.com/paddock-rl/paddock/internal/grading/witness"
	"github.com/paddock-rl/paddock/internal/guest"
)

// Baseline is what a task's verifier does in a sandbox that no step has touched. It is safe for concurrent use.
type Baseline struct {
	guard  *guard.Baseline
	report witness.Report
	// rewardFiles are those that the verifier wrote.
	rewardFiles []string
	reward      float64
	// complaint and junk are the signs of a broken verifier, if it showed any. junk says why it gave no reward.
	complaint complaint
	junk      error
	// exitCode is nil unless the verifier ran to its end.
	exitCode *int
	// complaintHarmless says that an episode has since earned a reward in spite of the same complaint.
	complaintHarmless atomic.Bool
}

// Doubtful reports whether the verifier was cut short or seems broken. The cause may pass, as with a failed download.
func (b *Baseline) Doubtful() bool {
	return b.exitCode == nil || b.complaint.line != "" || b.junk != nil || b.report.Broken() != nil
}

// BaselineKey is equal for two tasks that have the same Baseline in sandboxes of the same kind.
func (t *Task) BaselineKey() [sha256.Size]byte {
	request := t.request
	request.InPlace, request.KeepProcesses = false, false
	request.Cases = request.Cases[:min(len(request.Cases), 1)]
	hash := sha256.New()
	_ = json.NewEncoder(hash).Encode([]any{request, t.command}) // both are made for JSON
	return [sha256.Size]byte(hash.Sum(nil))
}

// Size is about how many bytes the baseline holds.
func (b *Baseline) Size() int { return b.guard.Size() + b.report.Size() }

// NewBaseline runs the verifier in a new sandbox of the task's template.
//
// An error with no Baseline means that the task cannot even be set up. With an error in the verifier's own run, the
// Baseline has what was known before that: unmended code may well break its sandbox.
func NewBaseline(ctx context.Context, sb Sandbox, task *Task) (*Baseline, error) {
	if err := writeStart(ctx, sb.Agent, task); err != nil {
		return nil, err
	}
	start, err := guard.Record(ctx, sb.Sandbox, task.guarded)
	if err != nil {
		return nil, fmt.Errorf("listing the task's files: %w", err)
	}
	v, err := newVerifier(ctx, sb, task, nil)
	if err != nil {
		return nil, err
	}
	b := &Baseline{guard: start}
	if task.hasCases() {
		result, err := v.runCase(task.request.Cases[0])
		b.exitCode, b.complaint = result.ExitCode, task.complaintOf(outcome{result: result})
		return b, err
	}
	if err := v.installWitnesses(ctx, witness.Report{}); err != nil {
		return nil, err
	}
	return b, b.learn(ctx, v)
}

// writeStart gives a new sandbox what the episode began with.
func writeStart(ctx context.Context, agent *guest.Client, task *Task) error {
	user := task.command.User
	if _, err := agent.Account(ctx, user); err != nil {
		return fmt.Errorf("verify_user: %w", err)
	}
	if _, err := agent.MakeDir(ctx, guest.File{Path: task.command.Dir, User: user}); err != nil {
		return fmt.Errorf("cwd: %w", err)
	}
	var files tarball
	files.addFiles(task, task.request.Files)
	if err := files.unpack(ctx, agent, user); err != nil {
		return fmt.Errorf("files: %w", err)
	}
	return nil
}

func (b *Baseline) learn(ctx context.Context, v *verifier) error {
	task := v.task
	o, err := v.verify(ctx)
	if err != nil {
		return err
	}
	if b.report, err = witness.Collect(ctx, v.agent); err != nil {
		return err
	}
	if err := b.report.KeepBytecode(ctx, v.agent); err != nil {
		return err
	}
	b.exitCode, b.rewardFiles = o.result.ExitCode, o.written()
	if len(b.report.TestFiles) == 0 { // otherwise it got as far as its tests, whatever it lacked on the way
		b.complaint = task.complaintOf(o)
	}
	b.reward = *score(task.request, task.anySource(), o).Reward
	b.junk = task.junkOf(o)
	return b.guard.Learn(ctx, v.sandbox.Sandbox, task.guarded, b.report)
}
