package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

//go:embed suite.py
var suiteSource string

var suite = []string{"sh", "-c", `cd "$0" && printf %s "$1" >test_suite.py && TMPDIR=$0 exec python3 -m pytest -q`, workDir, suiteSource}

func suiteCount(s scale) int { return s.size(8, 1) }

// suiteCluster makes no spare while the suites run.
func suiteCluster(s scale) devcluster.Config {
	return devcluster.Config{Slots: suiteCount(s), Spares: -1}
}

// suites runs a pytest suite on a quiet node, where gVisor's spinning helps, and several on a busy one, where it hurts.
func suites(ctx context.Context, r *rig) ([]report.Row, error) {
	alone, err := r.suitesAtOnce(ctx, "One pytest suite alone", 1)
	if err != nil {
		return nil, err
	}
	alone[0].Target = report.Target{Kind: report.RatioAtMost, Limit: 1}
	count := suiteCount(r.scale)
	together, err := r.suitesAtOnce(ctx, fmt.Sprintf("%d pytest suites at once", count), count)
	if err != nil {
		return alone, err
	}
	together[1].Target = report.Target{Kind: report.RatioAtMost, Limit: 2}
	return append(alone, together...), nil
}

// suitesAtOnce runs each suite in a new sandbox. Making and ending the sandboxes is not timed.
func (r *rig) suitesAtOnce(ctx context.Context, name string, count int) ([]report.Row, error) {
	atOnce := func(run func(ctx context.Context, i int) error) sampler {
		return timed(func(ctx context.Context) error {
			var group errgroup.Group
			for i := range count {
				group.Go(func() error { return run(ctx, i) })
			}
			return group.Wait()
		})
	}
	ours := func(ctx context.Context) (ms float64, err error) {
		group, err := r.api.CreateGroup(ctx, api.GroupRequest{Count: count})
		if err != nil {
			return 0, err
		}
		ms, err = atOnce(func(ctx context.Context, i int) error {
			_, err := r.exec(ctx, group.Leases[i].ID, suite...)
			return err
		})(ctx)
		for _, lease := range group.Leases {
			err = errors.Join(err, r.api.Release(ctx, lease.ID))
		}
		return ms, err
	}
	bare := func(ctx context.Context) (ms float64, err error) {
		sandboxes := make([]*bareSandbox, count)
		for i := range sandboxes {
			if sandboxes[i], err = r.bare.startIdle(ctx); err != nil {
				return 0, err
			}
			defer func() { err = errors.Join(err, sandboxes[i].close()) }()
		}
		return atOnce(func(_ context.Context, i int) error { return sandboxes[i].exec(suite...) })(ctx)
	}
	host := atOnce(func(ctx context.Context, _ int) error { return r.container(ctx, suite...) })

	samples, err := inTurn(ctx, r.size(3, 1), r.settle, ours, bare, host)
	if err != nil {
		return nil, err
	}
	return beside(report.Row{Name: name, Unit: report.Milliseconds}, samples, "bare runsc", "the host's kernel"), nil
}
