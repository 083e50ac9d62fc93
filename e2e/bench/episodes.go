package main

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

const episodeFile = workDir + "/answer"

// bareEpisode is an episode as one command.
var bareEpisode = []string{"sh", "-c", "echo 42 >" + episodeFile + "; exec cat " + episodeFile}

// episodeCallers is enough to fill the cores, although runsc spends much of a start waiting.
func episodeCallers(s scale) int { return s.size(3*runtime.NumCPU(), 2) }

func episodeCluster(s scale) devcluster.Config { return devcluster.Config{Slots: episodeCallers(s)} }

// episodes runs the shortest of episodes back to back, so that no spare hides what a sandbox costs.
func episodes(ctx context.Context, r *rig) ([]report.Row, error) {
	leases := make([]string, episodeCallers(r.scale))
	for i := range leases {
		lease, err := r.api.CreateLease(ctx, api.LeaseRequest{TTLSeconds: api.Seconds(time.Hour)})
		if err != nil {
			return nil, err
		}
		leases[i] = lease.ID
	}
	rate := func(episode func(ctx context.Context, caller int) error) sampler {
		return backToBack(len(leases), r.size(36, 2), episode)
	}
	samples, err := inTurn(ctx, r.size(3, 1), r.settle,
		rate(func(ctx context.Context, caller int) error { return r.episode(ctx, leases[caller]) }),
		rate(func(ctx context.Context, _ int) error { return r.bare.episode(ctx) }),
		rate(func(ctx context.Context, _ int) error { return r.container(ctx, bareEpisode...) }),
		rate(func(ctx context.Context, _ int) error { return r.batchJob(ctx, bareEpisode...) }),
	)
	if err != nil {
		return nil, err
	}
	rows := beside(report.Row{Name: "Episodes back to back", Unit: report.PerSecond}, samples, "runsc run, exec, delete", "a runc container each", "a Nomad batch job each")
	rows[0].Target = report.Target{Kind: report.RatioAtLeast, Limit: 1.5}

	samples, err = inTurn(ctx, r.size(10, 1), r.settle,
		timed(func(ctx context.Context) error { return r.episode(ctx, leases[0]) }),
		timed(func(ctx context.Context) error { return r.container(ctx, bareEpisode...) }),
		timed(func(ctx context.Context) error { return r.batchJob(ctx, bareEpisode...) }),
	)
	if err != nil {
		return rows, err
	}
	return append(rows, beside(report.Row{Name: "One episode, spare ready", Unit: report.Milliseconds}, samples, "a runc container", "a Nomad batch job")...), nil
}

func (r *rig) episode(ctx context.Context, lease string) error {
	if _, err := r.api.Reset(ctx, lease, api.ResetRequest{}); err != nil {
		return err
	}
	if err := r.api.WriteFile(ctx, lease, episodeFile, strings.NewReader("42\n"), api.WriteOptions{}); err != nil {
		return err
	}
	_, err := r.exec(ctx, lease, "cat", episodeFile)
	return err
}

func (b *bare) episode(ctx context.Context) error {
	s, err := b.startIdle(ctx)
	if err != nil {
		return err
	}
	return errors.Join(s.exec(bareEpisode...), s.delete())
}

// backToBack samples episodes a second. It times count of them from the middle of a run, when the
// spares are used up and every caller is at work.
func backToBack(callers, count int, episode func(ctx context.Context, caller int) error) sampler {
	return func(ctx context.Context) (float64, error) {
		first, last := callers, callers+count
		var mu sync.Mutex
		var ends []time.Time
		var group errgroup.Group
		for caller := range callers {
			group.Go(func() error {
				for more := true; more; {
					if err := episode(ctx, caller); err != nil {
						return err
					}
					mu.Lock()
					ends = append(ends, time.Now())
					more = len(ends) <= last
					mu.Unlock()
				}
				return nil
			})
		}
		if err := group.Wait(); err != nil {
			return 0, err
		}
		return float64(count) / ends[last].Sub(ends[first]).Seconds(), nil
	}
}
