package gvisor

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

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
