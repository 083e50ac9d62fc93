package nodeapi

import (
	"context"
	"crypto/tls"
	"net"
)

// conn is a connection to a node that tells when it is closed.
type conn struct {
	*bulkConn
	open   context.Context
	closed context.CancelFunc
}

func dial(ctx context.Context, addr string, config *tls.Config) (net.Conn, error) {
	raw, err := (&net.Dialer{Timeout: connectTimeout}).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	c := &conn{bulkConn: newBulkConn(raw, tls.Client, config)}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if err := c.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	c.open, c.closed = context.WithCancel(context.Background())
	return c, nil
}

func (c *conn) Close() error {
	defer c.closed()
	return c.bulkConn.Close()
}

// AfterClose is context.AfterFunc for the end of a Client's connection, as httptrace hands it out.
func AfterClose(traced net.Conn, f func()) (stop func() bool) {
	return context.AfterFunc(traced.(*conn).open, f)
}
