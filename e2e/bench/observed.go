package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/telemetry/otlptest"
)

func unobservedCluster(scale) devcluster.Config {
	return devcluster.Config{
		Slots: 1, Env: []string{"OTEL_SDK_DISABLED=true"}, Driver: func(c *driver.Config) { c.DisableTrajectories = true },
	}
}

// observed sets an exec that is recorded and traced beside one that is neither. Both are settings of
// whole processes, so it starts a second cluster beside off.
func observed(ctx context.Context, off *rig) (rows []report.Row, err error) {
	receiver, err := otlptest.Start(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, receiver.Stop()) }()
	on, err := startRig(ctx, devcluster.Config{BinDir: off.bin, Slots: 1, Env: []string{
		"OTEL_SDK_DISABLED=false", "OTEL_TRACES_EXPORTER=otlp", "OTEL_TRACES_SAMPLER=always_on",
		"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=" + receiver.HTTP + "/v1/traces",
	}}, off.scale)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, on.close()) }()

	err = off.withLease(ctx, api.LeaseRequest{}, func(plain string) error {
		return on.withLease(ctx, api.LeaseRequest{}, func(watched string) error {
			if err := errors.Join(off.settle(ctx), on.settle(ctx)); err != nil {
				return err
			}
			// Spans are exported in batches, which the median of single commands does not feel.
			run, execs := off.size(500, 3), 0
			for _, size := range []struct {
				name             string
				samples, running int
			}{
				{"Exec, recorded and traced", off.size(1000, 3), 1},
				{fmt.Sprintf("Exec, recorded and traced, mean of %d", run), off.size(5, 1), run},
			} {
				c := comparison{samples: size.samples, ours: on.meanExec(watched, size.running), baseline: off.meanExec(plain, size.running)}
				found, err := c.fill(ctx, report.Row{
					Name: size.name, Unit: report.Milliseconds, Against: "both off", Target: report.Target{Kind: report.RatioAtMost, Limit: 1.1},
				})
				if err != nil {
					return err
				}
				rows, execs = append(rows, found...), execs+(size.samples+1)*size.running
			}
			return on.checkObserved(ctx, receiver, watched, execs)
		})
	})
	return rows, err
}

// meanExec times n commands that do nothing, one after another.
func (r *rig) meanExec(lease string, n int) sampler {
	all := timed(func(ctx context.Context) (err error) {
		for i := 0; i < n && err == nil; i++ {
			_, err = r.exec(ctx, lease, "sh", "-c", "true")
		}
		return err
	})
	return func(ctx context.Context) (float64, error) {
		ms, err := all(ctx)
		return ms / float64(n), err
	}
}

// checkObserved fails unless each command has its record and its three spans.
func (r *rig) checkObserved(ctx context.Context, receiver *otlptest.Receiver, lease string, execs int) error {
	records, err := r.api.Trajectory(ctx, lease)
	if err != nil {
		return err
	}
	recorded := 0
	for _, record := range records {
		if record.Kind == api.KindCommand {
			recorded++
		}
	}
	if recorded != execs {
		return fmt.Errorf("%d of %d commands were recorded", recorded, execs)
	}
	return await(ctx, "every span", func() (bool, error) {
		return len(receiver.Spans("execute_tool exec")) == execs && len(receiver.Spans("POST /v1/leases/{id}/exec")) == 2*execs, nil
	})
}
