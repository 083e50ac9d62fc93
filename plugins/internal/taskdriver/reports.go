package taskdriver

import (
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/version"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
)

// checkTimeout is how long the first fingerprint waits for QEMU's check. Nomad takes seconds to pass on a later one.
const checkTimeout = 2 * time.Second

// Nomad reopens the streams of Fingerprint and TaskEvents without any delay, so both last until it cancels them.

// Fingerprint reports each new reason why the node cannot be opened, and then what it can run.
func (s *server) Fingerprint(_ *nomadpb.Empty, stream grpc.ServerStreamingServer[nomadpb.FingerprintReply]) error {
	var reported string
	node, err := s.node.await(stream.Context(), func(cause error) bool {
		if cause.Error() == reported {
			return false
		}
		reported = cause.Error()
		return stream.Send(&nomadpb.FingerprintReply{Health: nomadpb.Health_HEALTH_UNHEALTHY, Description: text(reported)}) != nil
	})
	if err != nil {
		return err
	}
	checking, cancel := context.WithTimeout(stream.Context(), checkTimeout)
	defer cancel()
	for {
		statuses, changed := node.Runtimes(checking)
		reply := fingerprint(statuses)
		storeChanged, err := node.StoreError()
		if err != nil {
			reply.Health, reply.Description = nomadpb.Health_HEALTH_UNHEALTHY, text("store: "+err.Error())
		}
		if err := stream.Send(reply); err != nil {
			return err
		}
		select {
		case <-stream.Context().Done():
			return nil
		case <-changed:
		case <-storeChanged:
		}
	}
}

// fingerprint is healthy even without QEMU. Jobs find the nodes that have it by its attributes.
func fingerprint(statuses []driver.RuntimeStatus) *nomadpb.FingerprintReply {
	const prefix = "driver." + Name + "."
	attrs := map[string]*nomadpb.Attribute{}
	set := func(key, value string) {
		attrs[key] = &nomadpb.Attribute{Value: &nomadpb.Attribute_Text{Text: text(value)}}
	}
	set(prefix+"version", version.String())
	remarks := []string{"Healthy"}
	for _, runtime := range statuses {
		// Nomad keeps an attribute that a later fingerprint leaves out, so a failure has to overwrite them.
		key := prefix + "runtime." + runtime.Name
		attrs[key] = &nomadpb.Attribute{Value: &nomadpb.Attribute_Flag{Flag: runtime.Err == nil}}
		set(key+".version", cmp.Or(runtime.Version, "none"))
		if runtime.Name == driver.RuntimeQEMU {
			set(key+".accelerator", cmp.Or(runtime.Accelerator, "none"))
		}
		if runtime.Err != nil {
			remarks = append(remarks, runtime.Err.Error())
		} else if runtime.NoKVM != "" {
			remarks = append(remarks, "microVMs run under emulation, which is no security boundary: "+runtime.NoKVM)
		}
	}
	return &nomadpb.FingerprintReply{Health: nomadpb.Health_HEALTH_HEALTHY, Description: text(strings.Join(remarks, "; ")), Attributes: attrs}
}

func (s *server) TaskEvents(_ *nomadpb.Empty, stream grpc.ServerStreamingServer[nomadpb.TaskEvent]) error {
	ctx := stream.Context()
	node, err := s.node.await(ctx, func(error) bool { return false })
	if err != nil {
		return err
	}
	events := node.Events(ctx)
	for {
		select {
		case <-ctx.Done():
			return nil
		case event, open := <-events:
			if !open {
				events = nil
				continue
			}
			err := stream.Send(&nomadpb.TaskEvent{
				Id:       event.TaskID,
				AllocId:  event.AllocID,
				TaskName: event.TaskName,
				At:       timestamppb.New(event.At),
				Message:  text(event.Message),
			})
			if err != nil {
				return err
			}
		}
	}
}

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
