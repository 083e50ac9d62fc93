package agent_test

import (
	"context"
	"crypto/rand"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// box is the real agent on the base root, and a client of it.
type box struct {
	*guest.Client
	t       *testing.T
	ctx     context.Context
	channel func() (io.ReadWriteCloser, error)
	// id is set under gVisor.
	id string
}

// everywhere runs a test under gVisor and on this machine's kernel, which stands for a microVM's.
// Tests that destroy or exhaust anything use inGVisor alone.
func everywhere(t *testing.T, test func(*testing.T, *box)) {
	t.Run("gvisor", func(t *testing.T) { test(t, inGVisor(t)) })
	t.Run("linux", func(t *testing.T) { test(t, inNamespaces(t)) })
}

func parts(t *testing.T) (agent, root string) {
	root, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	return filepath.Join(toolchaintest.Binaries(t, "paddock-guest"), "paddock-guest"), root
}

func inGVisor(t *testing.T) *box {
	agent, root := parts(t)
	runtime, err := gvisor.New(gvisor.Config{Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: agent, Dir: t.TempDir()})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, runtime.Close()) })
	id := strings.ToLower(rand.Text())
	s, err := runtime.Boot(t.Context(), sandbox.Spec{
		ID:     id,
		Shape:  sandbox.Shape{VCPUs: 2, MemoryMB: 256, DiskMB: 512, Processes: 128},
		Weight: 1000,
		Layers: []string{root},
	})
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			select {
			case <-s.Done():
				t.Logf("the sandbox died: %v", s.Death())
			case <-time.After(time.Second):
			}
		}
		require.NoError(t, s.Kill(context.Background()))
	})
	b := connect(t, s.Channel)
	b.id = id
	return b
}

// confine runs as PID 1 of new namespaces. It builds a root in memory, and becomes the agent there.
// That must be the root of the mount namespace too, to which a thread returns from the private view.
const confine = `set -e
mount -t tmpfs none "$1"; cd "$1"; mkdir upper work root; ln -s "$2" lower
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none root; cd root
mount -t proc -o ro none proc
mount -t tmpfs -o mode=755 none dev; mkdir dev/pts; mount -t devpts none dev/pts
for d in null zero urandom tty; do touch dev/$d; mount --bind /dev/$d dev/$d; done
ln -s /proc/self/fd dev/fd; ln -s fd/0 dev/stdin; ln -s fd/2 dev/stderr
cp "$3" agent; mount --no-mtab --no-canonicalize --move . /; exec chroot . /agent`

func inNamespaces(t *testing.T) *box {
	agent, root := parts(t)
	dir := t.TempDir()
	open := func(name string) *os.File {
		path := filepath.Join(dir, name)
		syscall.Mkfifo(path, 0o600)
		f, err := os.OpenFile(path, os.O_RDWR, 0)
		require.NoError(t, err)
		t.Cleanup(func() { f.Close() })
		return f
	}
	cmd := exec.CommandContext(t.Context(), "sh", "-c", confine, "sh", t.TempDir(), root, agent)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = open("in"), open("out"), os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS,
		Unshareflags: syscall.CLONE_NEWNS,
		Setsid:       true,
	}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { cmd.Wait() })
	return connect(t, func() (io.ReadWriteCloser, error) { return fifos{open("out"), open("in")}, nil })
}

type fifos struct{ in, out *os.File }

func (f fifos) Read(p []byte) (int, error)  { return f.in.Read(p) }
func (f fifos) Write(p []byte) (int, error) { return f.out.Write(p) }
func (f fifos) Close() error                { f.in.Close(); return f.out.Close() }

func connect(t *testing.T, channel func() (io.ReadWriteCloser, error)) *box {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	b := &box{t: t, ctx: ctx, channel: channel}
	t.Cleanup(func() {
		cancel()
		if b.Client != nil {
			b.Close()
		}
	})
	b.reconnect()
	return b
}

func (b *box) reconnect() {
	if b.Client != nil {
		b.Close()
	}
	stream, err := b.channel()
	require.NoError(b.t, err)
	b.Client, err = guest.Connect(b.ctx, stream)
	require.NoError(b.t, err)
}

func script(text string) guest.Command {
	return guest.Command{ID: rand.Text(), Script: text, MaxOutput: 1 << 20}
}

// filled gives a command an id and room for output, unless it has them.
func filled(c guest.Command) guest.Command {
	if c.ID == "" {
		c.ID = rand.Text()
	}
	if c.MaxOutput == 0 {
		c.MaxOutput = 1 << 20
	}
	return c
}

func (b *box) run(c guest.Command) guest.Result {
	b.t.Helper()
	result, err := b.Run(b.ctx, filled(c))
	require.NoError(b.t, err)
	return result
}

// out runs a command that must succeed, and returns its stdout without the space around it.
func (b *box) out(c guest.Command) string {
	b.t.Helper()
	result := b.run(c)
	require.Zero(b.t, result.Exit, "%.200s\n%s%s", c.Script, result.Stdout, result.Stderr)
	return strings.TrimSpace(string(result.Stdout))
}

func (b *box) sh(text string) string {
	b.t.Helper()
	return b.out(script(text))
}

func (b *box) await(condition string) {
	b.t.Helper()
	b.sh("until " + condition + "; do sleep 0.02; done")
}

// begin runs a command without waiting. The function that it returns waits.
func (b *box) begin(c guest.Command) func() (guest.Result, error) {
	var result guest.Result
	var err error
	client, done := b.Client, make(chan struct{})
	go func() {
		defer close(done)
		result, err = client.Run(b.ctx, filled(c))
	}()
	return func() (guest.Result, error) {
		<-done
		return result, err
	}
}

// killed runs a command until a condition holds, kills it, and returns its result.
func (b *box) killed(c guest.Command, condition string) guest.Result {
	b.t.Helper()
	c = filled(c)
	wait := b.begin(c)
	b.await(condition)
	require.NoError(b.t, b.Kill(b.ctx, c.ID))
	result, err := wait()
	require.NoError(b.t, err)
	return result
}

func (b *box) start(c guest.Command) string {
	b.t.Helper()
	p, err := b.Start(b.ctx, filled(c))
	require.NoError(b.t, err)
	return p.ID
}

// follow returns a background command's stdout from an offset.
func (b *box) follow(id string, from int64) (string, guest.Exit) {
	b.t.Helper()
	var out strings.Builder
	exit, err := b.Output(b.ctx, id, wiretypes.Offsets{Stdout: from}, func(c guest.Chunk) error {
		if !c.Stderr {
			out.Write(c.Data)
		}
		return nil
	})
	require.NoError(b.t, err)
	return out.String(), exit
}

func (b *box) isBusy() bool {
	b.t.Helper()
	busy, err := b.Busy(b.ctx)
	require.NoError(b.t, err)
	return busy
}

// sleepers lists the arguments of the sleep processes that live.
func (b *box) sleepers() []string {
	return strings.Fields(b.sh(`ps -eo args | sed -n 's/^sleep //p' | sort`))
}

func requireKind(t *testing.T, want guest.Kind, err error) {
	t.Helper()
	var refusal *guest.Error
	require.ErrorAs(t, err, &refusal)
	require.Equal(t, want, refusal.Kind, refusal.Message)
}

var sigkill = guest.Exit{Code: 137, Signal: 9, Killed: true}
