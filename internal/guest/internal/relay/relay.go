// Package relay joins a connection to a stream of the channel, alike on the host and in the guest.
package relay

import (
	"context"
	"io"
	"net"
	"sync"

	"github.com/paddock-rl/paddock/internal/guest/channel"
)

// A buffer starts small, since most connections are idle, and grows once a read fills it.
const (
	smallBuffer = 16 << 10
	largeBuffer = 256 << 10
)

// Join copies both ways until both have ended, and then closes conn and stream. An end of input is
// passed on as a half-close and a failure as a reset, so a cut download never looks complete.
func Join(conn net.Conn, stream *channel.Stream) {
	abort := sync.OnceFunc(func() {
		_ = stream.Close()
		Reset(conn)
	})
	stop := context.AfterFunc(stream.Context(), abort)
	var inbound sync.WaitGroup
	var delivered bool
	inbound.Go(func() { delivered = pump(conn, stream, abort) })
	sent := pump(stream, conn, abort)
	inbound.Wait()
	if !stop() || !sent || !delivered {
		abort()
	}
	_ = stream.Close()
	_ = conn.Close()
}

// pump reports whether all of from arrived. A failed write leaves the other direction to finish,
// since a peer that has stopped reading may still have a reply on its way.
func pump(to io.Writer, from io.Reader, abort func()) bool {
	buffer := make([]byte, smallBuffer)
	for {
		n, err := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return false
			}
		}
		switch {
		case err == io.EOF:
			if half, ok := to.(interface{ CloseWrite() error }); ok {
				_ = half.CloseWrite() // a peer that is gone shows in the other direction
			}
			return true
		case err != nil:
			abort()
			return false
		case n == smallBuffer && len(buffer) == smallBuffer:
			buffer = make([]byte, largeBuffer)
		}
	}
}

// Reset closes conn so that its peer gets an error, not an end of input.
func Reset(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
