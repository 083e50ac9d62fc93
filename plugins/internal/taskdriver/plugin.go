// Package taskdriver serves a driver.Node to Nomad as the task driver "paddock".
//
// Nomad launches the plugin three times at each start, twice only to ask about it, and those copies
// can overlap a live one. So nothing is locked, opened or cleaned up until a call needs the node.
package taskdriver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/version"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
	"github.com/paddock-rl/paddock/plugins/internal/schema"
)

// Name is what jobs call the driver.
const Name = "paddock"

// Handshake is how Nomad and its plugins recognise each other.
var Handshake = plugin.HandshakeConfig{
	ProtocolVersion:  2,
	MagicCookieKey:   "NOMAD_PLUGIN_MAGIC_COOKIE",
	MagicCookieValue: "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255",
}

// Serve runs the plugin until Nomad ends it. Sandboxes go on running.
func Serve() {
	// When the agent is killed, stderr becomes a dead pipe, and Go ends a process that writes to it.
	// Ignoring the signal would do too, but child processes would inherit that.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	// Nomad reads JSON lines from stderr, and filters them by its own log level.
	logger := hclog.New(&hclog.LoggerOptions{Output: os.Stderr, JSONFormat: true, Level: hclog.Debug})
	stopTracing := telemetry.Start("paddock-driver", logger) // It connects only once there is a span.
	defer stopTracing()
	s := &server{logger: logger, node: lazyNode{logger: logger}}
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: Handshake,
		Plugins:         plugin.PluginSet{"driver": s},
		GRPCServer:      plugin.DefaultGRPCServer,
		Logger:          logger,
	})
	s.node.close()
}

// server answers Nomad's calls.
type server struct {
	plugin.NetRPCUnsupportedPlugin
	nomadpb.UnimplementedBasePluginServer
	nomadpb.UnimplementedDriverServer

	logger hclog.Logger
	node   lazyNode
	// coreMHz is the speed of a core as the agent sees it, or 0.
	coreMHz atomic.Uint64
}

func (s *server) GRPCServer(_ *plugin.GRPCBroker, registry *grpc.Server) error {
	nomadpb.RegisterBasePluginServer(registry, s)
	nomadpb.RegisterDriverServer(registry, s)
	return nil
}

func (*server) GRPCClient(context.Context, *plugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, errors.New("the client side of this plugin is Nomad")
}

func (*server) PluginInfo(context.Context, *nomadpb.Empty) (*nomadpb.PluginInfoReply, error) {
	return &nomadpb.PluginInfoReply{
		Kind:        nomadpb.PluginKind_PLUGIN_KIND_DRIVER,
		ApiVersions: []string{"v0.1.0"},
		Version:     version.String(),
		Name:        Name,
	}, nil
}

func (*server) ConfigSchema(context.Context, *nomadpb.Empty) (*nomadpb.SchemaReply, error) {
	return &nomadpb.SchemaReply{Spec: schema.Of[driver.Config](map[string]string{"spares": "16"})}, nil
}

func (s *server) SetConfig(_ context.Context, req *nomadpb.SetConfigRequest) (*nomadpb.Empty, error) {
	config, err := schema.Decode[driver.Config](req.GetMsgpack())
	if err != nil {
		return nil, err
	}
	s.node.configure(config)
	if cores := req.GetAgent().GetDriver().GetTopology().GetCores(); len(cores) > 0 {
		s.coreMHz.Store(cmp.Or(cores[0].GetMaxMhz(), cores[0].GetBaseMhz(), cores[0].GetGuessedMhz()))
	}
	return &nomadpb.Empty{}, nil
}

func (*server) TaskConfigSchema(context.Context, *nomadpb.Empty) (*nomadpb.SchemaReply, error) {
	return &nomadpb.SchemaReply{Spec: schema.Of[driver.TaskConfig](nil)}, nil
}

func (*server) Capabilities(context.Context, *nomadpb.Empty) (*nomadpb.CapabilitiesReply, error) {
	return &nomadpb.CapabilitiesReply{Capabilities: &nomadpb.CapabilitiesReply_Capabilities{
		Signals: true,
		Exec:    true,
		// With any other isolation Nomad copies the agent's environment into the task's.
		Isolation: nomadpb.CapabilitiesReply_ISOLATION_IMAGE,
		Networks:  []nomadpb.CapabilitiesReply_Network{nomadpb.CapabilitiesReply_NETWORK_HOST},
		// The node writes the log files itself, which saves a 25 MiB logmon process for each slot.
		NoLogCollection: true,
	}}, nil
}

// reopenEvery is how long a failure to open the node stands before the next attempt.
const reopenEvery = 2 * time.Second

var errClosed = errors.New("the plugin is shutting down")

// lazyNode opens the node at the first call that needs it, and again after each failure.
type lazyNode struct {
	logger hclog.Logger

	mu     sync.Mutex
	config driver.Config
	node   *driver.Node
	closed bool
	// err is the latest failure to open. The failures began at firstFailure.
	err                       error
	firstFailure, lastFailure time.Time
}

func (l *lazyNode) configure(config driver.Config) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.config = config
}

func (l *lazyNode) get() (*driver.Node, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.closed:
		return nil, errClosed
	case l.node != nil:
		return l.node, nil
	case l.err != nil && time.Since(l.lastFailure) < reopenEvery:
		return nil, l.err
	}

	node, err := openNode(l.config, l.logger)
	if err == nil {
		l.node = node
		return node, nil
	}
	l.lastFailure = time.Now()
	if l.err == nil {
		l.firstFailure = l.lastFailure
	}
	if l.err == nil || l.err.Error() != err.Error() {
		l.logger.Error("cannot run sandboxes; will keep trying", "error", err)
	}
	l.err = err
	return nil, err
}

// await is get, repeated until it works, ctx is done, or giveUp returns true for a failure.
func (l *lazyNode) await(ctx context.Context, giveUp func(error) bool) (*driver.Node, error) {
	for {
		node, err := l.get()
		if err == nil || giveUp(err) {
			return node, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(reopenEvery):
		}
	}
}

// failingFor is how long ago the node first failed to open.
func (l *lazyNode) failingFor() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.firstFailure)
}

func (l *lazyNode) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if l.node == nil {
		return
	}
	if err := l.node.Close(); err != nil {
		l.logger.Error("cannot close the node", "error", err)
	}
}

// openNode looks for the programs at each attempt, so that installing one cures the node.
func openNode(config driver.Config, logger hclog.Logger) (*driver.Node, error) {
	var err error
	if config.Sentry == "" && config.Runsc == "" {
		if config.Sentry, err = findProgram("paddock-sentry"); err != nil {
			return nil, fmt.Errorf("put paddock-sentry beside the plugin or on PATH, or set sentry in the plugin's config: %w", err)
		}
	}
	if config.Agent == "" {
		if config.Agent, err = findProgram("paddock-guest"); err != nil {
			return nil, fmt.Errorf("put paddock-guest beside the plugin or on PATH, or set agent in the plugin's config: %w", err)
		}
	}
	if config.QEMU != nil && config.QEMU.Init == "" {
		// Without it the node still runs gVisor, and says what QEMU lacks.
		block := *config.QEMU
		block.Init, _ = findProgram("paddock-init")
		config.QEMU = &block
	}
	return driver.Open(config, logger)
}

// findProgram looks beside the plugin, and then on PATH.
func findProgram(name string) (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), name)); err == nil {
			return path, nil
		}
	}
	return exec.LookPath(name)
}
