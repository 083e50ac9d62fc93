package taskdriver_test

import (
	"context"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
	"github.com/paddock-rl/paddock/plugins/internal/taskdriver"
)

// These tests play Nomad, for the moments that a real agent cannot be held at. Package e2e has the rest.

type object = map[string]any

type client struct {
	plugin.NetRPCUnsupportedPlugin
	nomadpb.BasePluginClient
	nomadpb.DriverClient
}

func (*client) GRPCServer(*plugin.GRPCBroker, *grpc.Server) error { return nil }

func (c *client) GRPCClient(_ context.Context, _ *plugin.GRPCBroker, conn *grpc.ClientConn) (any, error) {
	c.BasePluginClient, c.DriverClient = nomadpb.NewBasePluginClient(conn), nomadpb.NewDriverClient(conn)
	return c, nil
}

func encode(t *testing.T, block object) []byte {
	t.Helper()
	data, err := msgpack.Marshal(block)
	require.NoError(t, err)
	return data
}

// launch starts the plugin with an empty PATH, and with settings on top of a working config.
func launch(t *testing.T, settings object) *client {
	t.Helper()
	bin := toolchaintest.Binaries(t, "nomad-driver-paddock", "paddock-guest", "paddock-sentry")
	cmd := exec.Command(filepath.Join(bin, "nomad-driver-paddock"))
	cmd.Env = []string{"PATH=" + t.TempDir()}
	config := object{"state_dir": t.TempDir(), "store": t.TempDir()}
	maps.Copy(config, settings)

	c := &client{}
	host := plugin.NewClient(&plugin.ClientConfig{
		HandshakeConfig:  taskdriver.Handshake,
		Plugins:          plugin.PluginSet{"driver": c},
		AllowedProtocols: []plugin.Protocol{plugin.ProtocolGRPC},
		Cmd:              cmd,
		SkipHostEnv:      true,
		Logger:           hclog.New(&hclog.LoggerOptions{Output: t.Output(), Level: hclog.Info}),
		StartTimeout:     5 * time.Minute,
	})
	t.Cleanup(host.Kill)
	protocol, err := host.Client()
	require.NoError(t, err)
	_, err = protocol.Dispense("driver")
	require.NoError(t, err)
	_, err = c.SetConfig(t.Context(), &nomadpb.SetConfigRequest{Msgpack: encode(t, config)})
	require.NoError(t, err)
	return c
}

func TestBeingAskedAboutTouchesNothing(t *testing.T) {
	state := filepath.Join(t.TempDir(), "state")
	c := launch(t, object{"state_dir": state})
	info, err := c.PluginInfo(t.Context(), &nomadpb.Empty{})
	require.NoError(t, err)
	require.Equal(t, "paddock", info.GetName())
	_, err = c.ConfigSchema(t.Context(), &nomadpb.Empty{})
	require.NoError(t, err)
	_, err = c.TaskConfigSchema(t.Context(), &nomadpb.Empty{})
	require.NoError(t, err)
	require.NoDirExists(t, state)

	_, err = c.SetConfig(t.Context(), &nomadpb.SetConfigRequest{Msgpack: encode(t, object{"spares": 0.5})})
	require.ErrorContains(t, err, "spares must be a whole number")
}

func TestUnhealthyUntilCured(t *testing.T) {
	sentry := filepath.Join(t.TempDir(), "sentry")
	c := launch(t, object{"sentry": sentry})
	stream, err := c.Fingerprint(t.Context(), &nomadpb.Empty{})
	require.NoError(t, err)
	reply, err := stream.Recv()
	require.NoError(t, err)
	require.Equal(t, nomadpb.Health_HEALTH_UNHEALTHY, reply.GetHealth())
	require.Contains(t, reply.GetDescription(), "reading paddock-sentry")

	// A sick node is no fault of the job, so Nomad is told to try again.
	task := &nomadpb.Task{Id: "a/t/1", MsgpackConfig: encode(t, object{"command": "true"})}
	_, err = c.StartTask(t.Context(), &nomadpb.StartRequest{Task: task})
	details := status.Convert(err).Details()
	require.Len(t, details, 1)
	require.True(t, details[0].(*nomadpb.RecoverableError).GetRecoverable())

	require.NoError(t, os.Symlink(toolchaintest.Binary(t, "paddock-sentry"), sentry))
	reply, err = stream.Recv()
	require.NoError(t, err)
	require.Equal(t, nomadpb.Health_HEALTH_HEALTHY, reply.GetHealth(), reply.GetDescription())
	require.True(t, reply.GetAttributes()["driver.paddock.runtime.gvisor"].GetFlag())
}

func TestBadTaskConfigIsFinal(t *testing.T) {
	c := launch(t, nil)
	task := &nomadpb.Task{Id: "a/t/1", MsgpackConfig: encode(t, object{"command": "true", "vcpus": 1.5})}
	_, err := c.StartTask(t.Context(), &nomadpb.StartRequest{Task: task})
	require.ErrorContains(t, err, "vcpus")
	require.Empty(t, status.Convert(err).Details())
}

func TestUnknownTask(t *testing.T) {
	c, ctx := launch(t, nil), t.Context()
	const id = "a/t/1"
	_, err := c.StopTask(ctx, &nomadpb.StopRequest{Id: id})
	require.NoError(t, err)
	_, err = c.DestroyTask(ctx, &nomadpb.TaskRequest{Id: id})
	require.NoError(t, err)
	_, err = c.WaitTask(ctx, &nomadpb.TaskRequest{Id: id})
	require.Equal(t, codes.NotFound, status.Code(err))
	_, err = c.RecoverTask(ctx, &nomadpb.RecoverRequest{Handle: &nomadpb.Handle{Version: 1, Task: &nomadpb.Task{Id: id}}})
	require.Equal(t, codes.NotFound, status.Code(err))
	_, err = c.RecoverTask(ctx, &nomadpb.RecoverRequest{Handle: &nomadpb.Handle{Version: 2, Task: &nomadpb.Task{Id: id}}})
	require.ErrorContains(t, err, "version 2")
}
