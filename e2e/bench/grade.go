package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

const (
	hiddenTest     = "/tests/test_a.py"
	hiddenTestText = "from a import double\ndef test(): assert double(21) == 42\n"
	verifier       = "python3 -m pytest -q /tests"
	gradedDir      = "/work"
)

// grade runs one verifier under the guard and plainly. Each sample has an episode of its own, since a grade in place
// changes its sandbox. The first grade, which inTurn drops, makes the task's baseline.
func grade(ctx context.Context, r *rig) (rows []report.Row, err error) {
	err = r.withLease(ctx, standbyAtOnce, func(lease string) error {
		samples, err := inTurn(ctx, r.size(20, 1), func(ctx context.Context) error { return r.solve(ctx, lease) },
			timed(func(ctx context.Context) error { return r.gradeGuarded(ctx, lease, true) }),
			timed(func(ctx context.Context) error { return r.gradeGuarded(ctx, lease, false) }),
			func(ctx context.Context) (float64, error) { return r.gradePlainly(ctx, lease) },
			timed(func(ctx context.Context) error { return r.gradeInFork(ctx, lease) }),
		)
		if err != nil {
			return err
		}
		inPlace, inCopy, plain, inFork := samples[0], samples[1], samples[2], samples[3]
		const plainly = "the verifier by exec"
		target := report.Target{Kind: report.ExcessAtMost, Limit: 100}
		rows = []report.Row{
			{Name: "Guarded grade in place", Unit: report.Milliseconds, Ours: inPlace, Against: plainly, Baseline: plain, Target: target},
			{Name: "Guarded grade in a copy", Unit: report.Milliseconds, Ours: inCopy, Against: plainly, Baseline: plain, Target: target},
			{Name: "Guarded grade in a copy", Unit: report.Milliseconds, Ours: inCopy, Against: "fork, exec, release", Baseline: inFork},
		}
		return r.settleSnapshots(ctx)
	})
	return rows, err
}

// solve leaves the lease awake on a settled node, with the right answer and many files that the verifier does not use.
func (r *rig) solve(ctx context.Context, lease string) error {
	if _, err := r.api.Reset(ctx, lease, api.ResetRequest{}); err != nil {
		return err
	}
	steps := fmt.Sprintf(`mkdir -p %s/data && cd %[1]s && echo 'def double(x): return 2 * x' >a.py &&
		head -c %d /dev/urandom | split -a 3 -b 100000 - data/`, gradedDir, r.size(100e6, 1e6))
	if _, err := r.exec(ctx, lease, "sh", "-c", steps); err != nil {
		return err
	}
	if err := r.settleSnapshots(ctx); err != nil {
		return err
	}
	return r.awaitOutput(ctx, lease)
}

func (r *rig) gradeGuarded(ctx context.Context, lease string, inPlace bool) error {
	got, err := r.api.Grade(ctx, lease, api.GradeRequest{
		Cwd: gradedDir, Files: map[string]string{"a.py": "def double(x): return x\n"},
		Verify: verifier, VerifyFiles: map[string]string{hiddenTest: hiddenTestText}, InPlace: inPlace,
	})
	switch {
	case err != nil:
		return err
	case got.Status != api.GradeOK:
		return fmt.Errorf("the grade is %s: %s", got.Status, *got.Error)
	case *got.Reward != 1:
		return fmt.Errorf("the right answer scored %v: %q", *got.Reward, got.Verify.Stdout)
	default:
		return nil
	}
}

// gradePlainly times the verifier alone, and not the writing of its test.
func (r *rig) gradePlainly(ctx context.Context, lease string) (ms float64, err error) {
	if err := r.api.WriteFile(ctx, lease, hiddenTest, strings.NewReader(hiddenTestText), api.WriteOptions{}); err != nil {
		return 0, err
	}
	began := time.Now()
	result, err := r.api.Exec(ctx, lease, api.ExecRequest{Program: api.Program{Command: verifier, Cwd: gradedDir}, Grading: true})
	if err == nil && (result.ExitCode == nil || *result.ExitCode != 0) {
		err = fmt.Errorf("the verifier failed: %q", result.Stdout)
	}
	return millisecondsSince(began), err
}

func (r *rig) gradeInFork(ctx context.Context, lease string) error {
	group, err := r.api.Fork(ctx, lease, api.ForkRequest{Count: 1})
	if err != nil {
		return err
	}
	child := group.Leases[0].ID
	_, err = r.gradePlainly(ctx, child)
	return errors.Join(err, r.api.Release(ctx, child))
}
