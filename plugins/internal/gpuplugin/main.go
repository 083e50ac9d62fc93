// Command gpuplugin is a Nomad device plugin for the tests. Its GPUs exist only in name.
//
// The two of nvidia/gpu are granted as HashiCorp's plugin grants real ones, by UUID and nothing else.
// Those of acme/gpu come with device files and a mount.
package main

import (
	"context"
	"errors"
	"strings"

	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/paddock-rl/paddock/plugins/internal/gpuplugin/devicepb"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
	"github.com/paddock-rl/paddock/plugins/internal/schema"
	"github.com/paddock-rl/paddock/plugins/internal/taskdriver"
)

// uuidStem and a digit make the UUID of the GPU with that number.
const uuidStem = "GPU-00000000-0000-0000-0000-00000000000"

type config struct {
	// Tools is a directory that is granted, writable, with each GPU of acme.
	Tools string `msgpack:"tools"`
}

type server struct {
	plugin.NetRPCUnsupportedPlugin
	nomadpb.UnimplementedBasePluginServer
	devicepb.UnimplementedDevicePluginServer

	config config
}

func main() {
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: taskdriver.Handshake,
		Plugins:         plugin.PluginSet{"device": &server{}},
		GRPCServer:      plugin.DefaultGRPCServer,
	})
}

func (s *server) GRPCServer(_ *plugin.GRPCBroker, registry *grpc.Server) error { //nolint:unparam // go-plugin's signature
	nomadpb.RegisterBasePluginServer(registry, s)
	devicepb.RegisterDevicePluginServer(registry, s)
	return nil
}

func (*server) GRPCClient(context.Context, *plugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, errors.New("the client side of this plugin is Nomad")
}

func (*server) PluginInfo(context.Context, *nomadpb.Empty) (*nomadpb.PluginInfoReply, error) {
	return &nomadpb.PluginInfoReply{Kind: nomadpb.PluginKind_PLUGIN_KIND_DEVICE, ApiVersions: []string{"v0.1.0"}, Version: "1.0.0", Name: "gpuplugin"}, nil
}

func (*server) ConfigSchema(context.Context, *nomadpb.Empty) (*nomadpb.SchemaReply, error) {
	return &nomadpb.SchemaReply{Spec: schema.Of[config](nil)}, nil
}

func (s *server) SetConfig(_ context.Context, req *nomadpb.SetConfigRequest) (_ *nomadpb.Empty, err error) {
	s.config, err = schema.Decode[config](req.GetMsgpack())
	return &nomadpb.Empty{}, err
}

func (*server) Fingerprint(_ *devicepb.Empty, stream grpc.ServerStreamingServer[devicepb.Inventory]) error {
	group := func(vendor, name string, ids ...string) *devicepb.Inventory_Group {
		g := &devicepb.Inventory_Group{Vendor: vendor, Type: "gpu", Name: name}
		for _, id := range ids {
			g.Units = append(g.Units, &devicepb.Inventory_Unit{Id: id, Healthy: true})
		}
		return g
	}
	err := stream.Send(&devicepb.Inventory{Groups: []*devicepb.Inventory_Group{
		group("nvidia", "imagined", uuidStem+"0", uuidStem+"1"),
		group("acme", "two", "/dev/nvidia2"),
		group("acme", "three", "/dev/nvidia3"),
	}})
	if err == nil {
		<-stream.Context().Done()
	}
	return err
}

func (s *server) Reserve(_ context.Context, req *devicepb.ReserveRequest) (*devicepb.ReserveReply, error) {
	ids := strings.Join(req.GetIds(), ",")
	if strings.HasPrefix(ids, uuidStem) {
		return &devicepb.ReserveReply{Grant: &devicepb.Grant{Env: map[string]string{"NVIDIA_VISIBLE_DEVICES": ids}}}, nil
	}
	grant := &devicepb.Grant{
		Env:    map[string]string{"ACME_DEVICES": ids},
		Mounts: []*devicepb.Grant_Mount{{HostPath: s.config.Tools, TaskPath: "/opt/acme"}},
	}
	for _, file := range append(req.GetIds(), "/dev/nvidiactl", "/dev/nvidia-uvm") {
		grant.Devices = append(grant.Devices, &devicepb.Grant_Device{HostPath: file, TaskPath: file, Permissions: "rw"})
	}
	return &devicepb.ReserveReply{Grant: grant}, nil
}

func (*server) Stats(_ *devicepb.Empty, stream grpc.ServerStreamingServer[devicepb.Empty]) error {
	<-stream.Context().Done()
	return nil
}
