package taskdriver

import (
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/version"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
)

// checkTimeout is how long the first fingerprint waits for QEMU's check. Nomad takes seconds to pass on a later one.
const checkTimeout = 2 * time.Second

// Nomad reopens the two streams in this file without any delay, so both last until it cancels them.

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
