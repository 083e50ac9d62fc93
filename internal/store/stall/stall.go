// Package stall makes HTTP transfers fail when the other side goes silent.
//
// A deadline for a whole request cannot do that, since an honest download may take hours.
package stall

import (
	"context"
	"net"
	"net/http"
	"time"
)

// Limit is longer than any working server stays silent.
const Limit = 2 * time.Minute

// Guard changes t so that its connections break once no byte has moved either way for limit.
func Guard(t *http.Transport, limit time.Duration) {
	dialer := net.Dialer{Timeout: 30 * time.Second}
	t.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		c, err := dialer.DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return conn{c, limit}, nil
	}
}

// conn moves both deadlines on every call, as a reply is awaited all through a long upload.
// Setting a deadline fails only on a closed connection, which the call that follows reports.
type conn struct {
	net.Conn
	limit time.Duration
}

func (c conn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.limit))
	return c.Conn.Read(p)
}

func (c conn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.limit))
	return c.Conn.Write(p)
}
