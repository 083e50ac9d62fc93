package taskdriver

import (
	"context"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
)

// CPUBetween is the CPU use reported for two readings a second apart, on a core of 2 GHz.
func CPUBetween(before, after sandbox.Usage) *nomadpb.CPUUsage {
	now := time.Now()
	return sample{after, now.Add(time.Second)}.since(sample{before, now}, 2000).GetCpu()
}

// FollowCPU reports the percent of each sample that is sent, when one is taken every second.
func FollowCPU(ctx context.Context, usage func() sandbox.Usage, report func(percent float64)) error {
	return follow(ctx, time.Second, usage, func(previous, current sample) error {
		report(current.since(previous, 2000).GetCpu().GetPercent())
		return nil
	})
}
