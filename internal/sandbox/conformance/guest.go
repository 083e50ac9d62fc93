package conformance

import (
	"crypto/rand"
	"io"
	"strconv"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

const maxOutput = 1 << 20

// Guest is a sandbox and a client of its agent. Its methods fail the test on any error.
type Guest struct {
	sandbox.Sandbox
	Spec   sandbox.Spec
	Client *guest.Client
	host   *Host
}

// Boot starts a sandbox and connects to it.
func (h *Host) Boot(spec sandbox.Spec) *Guest {
	h.Helper()
	s, err := h.Runtime.Boot(h.ctx, spec)
	require.NoError(h, err)
	return h.connect(s, spec)
}

// template is a snapshot of a new sandbox of the usual spec, which the checks of a suite share.
type template struct {
	dir string

	mu    sync.Mutex
	taken bool
}

// Start is Boot for a check that needs a new sandbox, however it came about. An emulated boot takes
// seconds, so there a spec that Host.Spec gave is booted only once.
func (h *Host) Start(spec sandbox.Spec) *Guest {
	h.Helper()
	if h.template == nil || !h.Runtime.Info().Emulated || spec.Shape != h.shape() || len(spec.Layers) != 1 || len(spec.Mounts) > 0 {
		return h.Boot(spec)
	}
	h.template.take(h)
	s, err := h.Runtime.Restore(h.ctx, spec, h.template.dir)
	require.NoError(h, err)
	return h.connect(s, spec)
}

func (t *template) take(h *Host) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.taken {
		g := h.Boot(h.Spec())
		g.Sh("true") // Its copies then have a shell in their caches.
		require.NoError(h, g.Snapshot(h.ctx, t.dir))
		t.taken = true
		require.NoError(h, g.Kill(h.ctx))
	}
}

// Restore starts a copy of a snapshot under a new id, and connects to it.
func (h *Host) Restore(spec sandbox.Spec, dir string) *Guest {
	h.Helper()
	spec.ID = h.newID()
	s, err := h.Runtime.Restore(h.ctx, spec, dir)
	require.NoError(h, err)
	return h.connect(s, spec)
}

// Adopt takes over a living sandbox, and connects to it.
func (h *Host) Adopt(spec sandbox.Spec) *Guest {
	h.Helper()
	s, err := h.Runtime.Adopt(h.ctx, spec.ID)
	require.NoError(h, err)
	return h.connect(s, spec)
}

// Readopt does to a guest what a restart of the driver would.
func (g *Guest) Readopt() *Guest {
	g.host.Helper()
	require.NoError(g.host, g.Client.Close())
	g.host.Reopen()
	return g.host.Adopt(g.Spec)
}

func (h *Host) connect(s sandbox.Sandbox, spec sandbox.Spec) *Guest {
	h.Helper()
	g := &Guest{Sandbox: s, Spec: spec, host: h}
	g.reconnect()
	h.Cleanup(func() { _ = g.Client.Close() })
	h.PIDs(spec.ID)
	return g
}

// RequireDeath waits for a sandbox to die of the cause.
func (h *Host) RequireDeath(s sandbox.Sandbox, cause sandbox.Cause) {
	h.Helper()
	select {
	case <-s.Done():
	case <-h.ctx.Done():
		h.Fatal("the sandbox did not die")
	}
	require.Equal(h, cause, s.Death().Cause, s.Death().Detail)
	require.NotZero(h, s.Death().Detail)
	require.NotContains(h, s.Death().Detail, "\n")
}

func (g *Guest) reconnect() {
	g.host.Helper()
	if g.Client != nil {
		_ = g.Client.Close()
	}
	stream, err := g.Channel()
	require.NoError(g.host, err, g.Death())
	client, err := guest.Connect(g.host.ctx, stream)
	require.NoError(g.host, err, g.Death())
	g.Client = client
}

// Command makes a script into a command with a new id.
func Command(script string) guest.Command {
	return guest.Command{ID: rand.Text(), Script: script, Env: toolchain.BaseEnv, MaxOutput: maxOutput}
}

// Run runs a command, whatever its exit code.
func (g *Guest) Run(command guest.Command) guest.Result {
	g.host.Helper()
	result, err := g.Client.Run(g.host.ctx, command)
	require.NoError(g.host, err, "%s; death: %v", command.Script, g.Death())
	return result
}

// Sh runs a script that must succeed, and returns its output without the space around it.
func (g *Guest) Sh(script string) string {
	g.host.Helper()
	result := g.Run(Command(script))
	require.Zero(g.host, result.Exit, "%s\n%s%s", script, result.Stdout, result.Stderr)
	return strings.TrimSpace(string(result.Stdout))
}

// fails runs a script that must fail, and returns its stderr.
func (g *Guest) fails(script string) string {
	g.host.Helper()
	result := g.Run(Command(script))
	require.NotZero(g.host, result.Exit.Code, "%s\n%s", script, result.Stdout)
	return string(result.Stderr)
}

func (g *Guest) number(script string) int {
	g.host.Helper()
	n, err := strconv.Atoi(g.Sh(script))
	require.NoError(g.host, err)
	return n
}

// await returns once a shell condition holds.
func (g *Guest) await(condition string) {
	g.host.Helper()
	g.Sh("until " + condition + "; do sleep " + scaled(g.host, "0.05", "0.3") + "; done")
}

// begin runs a script without waiting for it. The function that it returns waits.
func (g *Guest) begin(script string) (id string, wait func() (guest.Result, error)) {
	return g.beginCommand(Command(script))
}

func (g *Guest) beginCommand(command guest.Command) (id string, wait func() (guest.Result, error)) {
	client := g.Client
	wait = sync.OnceValues(func() (guest.Result, error) { return client.Run(g.host.ctx, command) })
	var running sync.WaitGroup
	running.Go(func() { _, _ = wait() })
	g.host.Cleanup(running.Wait)
	return command.ID, wait
}

// Save takes a snapshot, and returns its directory.
func (g *Guest) Save() string {
	g.host.Helper()
	dir := g.host.TempDir()
	require.NoError(g.host, g.Snapshot(g.host.ctx, dir))
	return dir
}

func (g *Guest) usage() sandbox.Usage {
	g.host.Helper()
	usage, err := g.Usage()
	require.NoError(g.host, err)
	return usage
}

func (g *Guest) write(path, text string) {
	g.host.Helper()
	require.NoError(g.host, g.Client.WriteFile(g.host.ctx, guest.File{Path: path}, strings.NewReader(text)))
}

func (g *Guest) read(path string) string {
	g.host.Helper()
	body, _, err := g.Client.ReadFile(g.host.ctx, guest.File{Path: path}, maxOutput)
	require.NoError(g.host, err)
	defer func() { _ = body.Close() }()
	data, err := io.ReadAll(body)
	require.NoError(g.host, err)
	return string(data)
}
