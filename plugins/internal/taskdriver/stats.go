package taskdriver

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
)

const (
	minStatsInterval = 100 * time.Millisecond
	// repeatStatsEvery is well within the minute after which Nomad drops a gauge that nothing has set.
	repeatStatsEvery = 20 * time.Second
)

// TaskStats sends a sample at once, with no CPU use in it yet, and then one for each interval.
func (s *server) TaskStats(req *nomadpb.StatsRequest, stream grpc.ServerStreamingServer[nomadpb.StatsReply]) error {
	task, err := s.task(req.GetId())
	if err != nil {
		return err
	}
	return follow(stream.Context(), max(req.GetInterval().AsDuration(), minStatsInterval), task.Usage, func(previous, current sample) error {
		return stream.Send(&nomadpb.StatsReply{Stats: &nomadpb.StatsReply_Stats{
			Id:    req.GetId(),
			At:    timestamppb.New(current.at),
			Total: current.since(previous, s.coreMHz.Load()),
		}})
	})
}

// follow samples usage until ctx is done. Nomad keeps the latest report, so those of a task at rest are
// seldom sent: they would cost more than all else about it.
func follow(ctx context.Context, interval time.Duration, usage func() sandbox.Usage, send func(previous, current sample) error) error {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	var previous, sent sample
	for resting := false; ; {
		current := sample{at: time.Now(), Usage: usage()}
		same := current.Usage == previous.Usage
		if !same || !resting || current.at.Sub(sent.at) >= repeatStatsEvery {
			if err := send(previous, current); err != nil {
				return err
			}
			sent, resting = current, same
		}
		previous = current
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

type sample struct {
	sandbox.Usage
	at time.Time
}

// since gives the memory in use now, and the CPU used after previous.
func (s sample) since(previous sample, coreMHz uint64) *nomadpb.Usage {
	cpu := &nomadpb.CPUUsage{Measured: []nomadpb.CPUUsage_Field{
		nomadpb.CPUUsage_SYSTEM, nomadpb.CPUUsage_USER, nomadpb.CPUUsage_TICKS, nomadpb.CPUUsage_PERCENT,
	}}
	if elapsed := s.at.Sub(previous.at).Seconds(); !previous.at.IsZero() && elapsed > 0 {
		// The kernel may shift time between user and system, so only their sum tells of a new sandbox.
		used, before := s.CPU(), previous.CPU()
		if used < before {
			previous.Usage, before = sandbox.Usage{}, 0
		}
		cpu.Percent = 100 * (used - before).Seconds() / elapsed
		cpu.User = min(max(100*(s.CPUUser-previous.CPUUser).Seconds()/elapsed, 0), cpu.Percent)
		cpu.System = cpu.Percent - cpu.User
		cpu.Ticks = cpu.Percent / 100 * float64(coreMHz)
	}
	return &nomadpb.Usage{Cpu: cpu, Memory: &nomadpb.MemoryUsage{
		Usage:    uint64(max(s.MemoryBytes, 0)),
		Measured: []nomadpb.MemoryUsage_Field{nomadpb.MemoryUsage_USAGE},
	}}
}
