package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

const controlLimit = time.Minute

// callSentry calls a method that has no argument but files, in gVisor's protocol of JSON over a socket.
// It returns state.ErrDead if the sentry has gone.
func callSentry(ctx context.Context, socket, method string, files ...*os.File) error {
	return callSentryWith(ctx, socket, method, "{}", files...)
}

// callSentryWith is callSentry with an argument, which is JSON.
func callSentryWith(ctx context.Context, socket, method, arg string, files ...*os.File) error {
	err := exchange(ctx, socket, method, arg, files, nil)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		err = ctx.Err()
	case hungUp(err):
		return state.ErrDead
	}
	return fmt.Errorf("call %s: %w", method, err)
}

// hungUp reports whether a sentry has closed its end of a socket, which it does only by dying.
func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNREFUSED)
}

// refusal is the error with which a sentry has answered a call.
type refusal string

// unknownMethod is the answer of a sentry that is older than the method.
const unknownMethod refusal = "unknown method"

func (r refusal) Error() string { return string(r) }

// exchange decodes the call's result into result, unless that is nil.
func exchange(ctx context.Context, socket, method, arg string, files []*os.File, result any) error {
	conn, err := dialSocket(ctx, socket)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var descriptors []int
	for _, file := range files {
		descriptors = append(descriptors, int(file.Fd()))
	}
	var rights []byte
	if len(descriptors) > 0 {
		rights = unix.UnixRights(descriptors...)
	}
	if _, _, err := conn.WriteMsgUnix(fmt.Appendf(nil, `{"method":%q,"arg":%s}`, method, arg), rights, nil); err != nil {
		return err
	}
	reply := struct {
		Success bool
		Err     string
		Result  any
	}{Result: result}
	if err := json.NewDecoder(io.LimitReader(conn, 1<<20)).Decode(&reply); err != nil {
		return err
	}
	if !reply.Success {
		return refusal(state.OneLine(reply.Err))
	}
	return nil
}

// dialSocket goes through a descriptor, since a socket's address holds only 108 bytes.
func dialSocket(ctx context.Context, path string) (*net.UnixConn, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	return new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d", fd)})
}

// channel is the host's ends of the FIFOs. Each is open one way, so both fail when the sandbox dies.
type channel struct{ from, to *os.File }

func (c channel) Read(p []byte) (int, error)  { return c.from.Read(p) }
func (c channel) Write(p []byte) (int, error) { return c.to.Write(p) }
func (c channel) Close() error                { return errors.Join(c.from.Close(), c.to.Close()) }

func (b *gvisorSandbox) Channel() (io.ReadWriteCloser, error) {
	from, to, err := state.OpenFIFOs(b.Path(fromGuest), b.Path(toGuest))
	if err != nil {
		return nil, fmt.Errorf("open the channel of sandbox %s: %w", b.ID, err)
	}
	b.input.Store(to)
	return channel{from, to}, nil
}

// A checkpoint moves whatever it can read from the guest's FIFOs into the sentry's own memory. The two
// functions below keep that from harming the channel.

// makeOutput returns the guest's end of the FIFO that it writes to. That end cannot be read, so a
// checkpoint leaves alone the output that the host has yet to take. While the host is away, writes fail.
func makeOutput(path string) (*os.File, error) {
	both, err := state.MakeFIFO(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = both.Close() }()
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// announceInput must follow every checkpoint. The guest can still read the input that the sentry has moved,
// but its poller is told of none until more arrives. So this sends one byte, which the agent skips.
//
// A File makes its writes one after another, which keeps the byte out of a frame. The write waits
// while the FIFO is full, and ends when the channel is closed.
func (b *gvisorSandbox) announceInput() {
	if input := b.input.Load(); input != nil {
		go func() { _, _ = input.Write([]byte{0}) }()
	}
}
