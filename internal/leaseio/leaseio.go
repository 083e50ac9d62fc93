// Package leaseio connects a user's own files, standard streams and ports to a lease, for the command line.
package leaseio

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/console"
)

// Lease is a lease, and the client that reaches it.
type Lease struct {
	Client *api.Client
	ID     string
}

// keepAlive renews the lease until ctx is done or the lease is gone. Background processes and tunnels
// may be silent for longer than its TTL.
func (l Lease) keepAlive(ctx context.Context) error {
	const shortest, longest = 250 * time.Millisecond, 30 * time.Second // this clock may disagree with the node's
	for period := shortest; ; {
		if err := clock.Sleep(ctx, period); err != nil {
			return err
		}
		lease, err := l.Client.Renew(ctx, l.ID, api.RenewRequest{})
		if code := api.CodeOf(err); code == api.CodeLeaseEnded || code == api.CodeNotFound || code == api.CodeUnauthorized {
			return err
		}
		if err == nil {
			period = min(max(time.Until(lease.ExpiresAt)/3, shortest), longest)
		}
	}
}

// Forward leads from a local address to a port in the sandbox.
type Forward struct {
	Local string `json:"local"`
	Port  uint16 `json:"port"`
}

// ForwardPorts serves forwards and keeps the lease alive. Once all listen it calls ready, with the
// addresses that they got. It returns nil when ctx ends, and an error if the lease ends first.
func (l Lease) ForwardPorts(ctx context.Context, forwards []Forward, ready func([]Forward) error) error {
	var work sync.WaitGroup
	serving, stop := context.WithCancelCause(ctx)
	defer work.Wait()
	defer stop(nil)
	if _, err := l.Client.Renew(serving, l.ID, api.RenewRequest{}); err != nil {
		return err
	}
	var listening []Forward
	for _, forward := range forwards {
		listener, err := new(net.ListenConfig).Listen(serving, "tcp", forward.Local)
		if err != nil {
			return fmt.Errorf("%w: choose another local port, or write 0:%d for a free one", err, forward.Port)
		}
		context.AfterFunc(serving, func() { _ = listener.Close() })
		work.Go(func() { stop(l.accept(serving, listener, forward.Port, &work)) })
		listening = append(listening, Forward{listener.Addr().String(), forward.Port})
	}
	if err := ready(listening); err != nil {
		return err
	}
	stop(l.keepAlive(serving))
	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(serving)
}

func (l Lease) accept(ctx context.Context, listener net.Listener, port uint16, work *sync.WaitGroup) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		work.Go(func() {
			defer conn.Close()
			tunnel, err := l.Client.Dial(ctx, l.ID, port)
			if err == nil {
				local, _ := conn.(*net.TCPConn)
				joinTunnels(ctx, local, tunnel)
			} else if ctx.Err() == nil {
				console.Warnf("port %d: %v", port, err)
			}
		})
	}
}

// joinTunnels copies both ways until both have ended. End of input is passed on; an error ends both.
func joinTunnels(ctx context.Context, a, b api.Tunnel) {
	closeBoth := func() { _, _ = a.Close(), b.Close() }
	defer closeBoth()
	defer context.AfterFunc(ctx, closeBoth)()
	pass := func(to, from api.Tunnel) {
		if _, err := io.Copy(to, from); err != nil || to.CloseWrite() != nil {
			closeBoth()
		}
	}
	var other sync.WaitGroup
	other.Go(func() { pass(a, b) })
	pass(b, a)
	other.Wait()
}
