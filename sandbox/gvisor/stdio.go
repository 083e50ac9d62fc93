package gvisor

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/paddock-rl/paddock/sandbox/internal/state"
)

// channel is the host's ends of the FIFOs. Each is open one way, so both fail when the sandbox dies.
type channel struct{ from, to *os.File }

func (c channel) Read(p []byte) (int, error)  { return c.from.Read(p) }
func (c channel) Write(p []byte) (int, error) { return c.to.Write(p) }
func (c channel) Close() error                { return errors.Join(c.from.Close(), c.to.Close()) }

func (b *box) Channel() (io.ReadWriteCloser, error) {
	from, to, err := state.OpenFIFOs(b.Path(fromGuest), b.Path(toGuest))
	if err != nil {
		return nil, fmt.Errorf("open the channel of sandbox %s: %w", b.ID, err)
	}
	return channel{from, to}, nil
}
