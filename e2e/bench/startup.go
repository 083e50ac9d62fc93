package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// sparelessCluster keeps sandboxes for free slots alone.
func sparelessCluster(scale) devcluster.Config { return devcluster.Config{Slots: 1, Spares: -1} }

// slowStart leases a template whose server takes 3 s to start: from its snapshot, and then from a pool that keeps it warm.
func slowStart(ctx context.Context, r *rig) ([]report.Row, error) {
	const name = "slow"
	server := fmt.Sprintf(`import sys, time; time.sleep(%g); open("/ready", "w"); print("ready", flush=True)`, float64(r.size(30, 1))/10)
	_, err := r.api.BuildTemplate(ctx, api.TemplateRequest{
		Name: name, From: "base", Start: "python3 -c '" + server + "; time.sleep(1e6)'", Ready: "test -e /ready",
	}, io.Discard)
	if err != nil {
		return nil, err
	}
	lease := func(req api.LeaseRequest) sampler {
		return func(ctx context.Context) (float64, error) { return r.leaseToOutput(ctx, req) }
	}
	samples, err := inTurn(ctx, r.size(5, 1), r.settle, lease(api.LeaseRequest{Template: name}), r.bare.toOutput("python3", "-c", server))
	if err != nil {
		return nil, err
	}
	row := report.Row{Name: "Template with a start-up of 3 s, no spare", Unit: report.Milliseconds, Target: report.Target{Kind: report.RatioAtMost, Limit: 0.1}}
	rows := beside(row, samples, "booting it")

	stop, err := r.runPool(ctx, name, map[string]any{"template": name})
	if err != nil {
		return rows, err
	}
	warm, err := inTurn(ctx, r.size(20, 1), r.settle, lease(api.LeaseRequest{Pool: name}))
	if err != nil {
		return rows, errors.Join(err, stop())
	}
	row = rows[0]
	row.Name, row.Ours, row.Target.Limit = "Template with a start-up of 3 s, spare ready", warm[0], 0.01
	return append(rows, row), stop()
}
