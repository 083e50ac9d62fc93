// Package network gives a guest without a network device its way out.
//
// It answers DNS with a loopback address for each name that the host allows, listens there, and
// carries each connection over the channel. It enforces nothing: the host checks every connection.
// Its sockets and names belong to no session, so they outlast a reconnect and a snapshot.
package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/relay"
	"github.com/paddock-rl/paddock/internal/guest/internal/steer"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/guest/rootfs"
)

// Network is the guest's resolver and proxies. It and its goroutines live as long as the agent.
type Network struct {
	names names

	mu       sync.Mutex
	session  *channel.Session
	attached *sync.Cond // signalled when session changes
}

// Start listens for DNS and as an HTTP proxy. On a machine that has a network device of its own it
// does nothing and returns nil, on which Attach is harmless. table is zero under gVisor.
func Start(table steer.Table) (*Network, error) {
	if alone, err := onlyLoopback(); err != nil || !alone {
		return nil, err
	}
	n := &Network{}
	n.attached = sync.NewCond(&n.mu)
	n.names = names{byName: map[string]*name{}, carry: n.carry, table: table}
	dns, err := shared.ListenPacket(context.Background(), "udp4", rootfs.Nameserver+":53")
	if err != nil {
		return nil, err
	}
	proxy, err := shared.Listen(context.Background(), "tcp4", wire.ProxyAddress)
	if err != nil {
		_ = dns.Close()
		return nil, err
	}
	go n.serveDNS(dns)
	go accept(proxy, n.proxy)
	return n, nil
}

// Attach sends what follows over session.
func (n *Network) Attach(session *channel.Session) {
	if n == nil {
		return
	}
	n.mu.Lock()
	n.session = session
	n.attached.Broadcast()
	n.mu.Unlock()
}

// ask makes a call to the host. One that a reconnect cuts short is made again, so to the guest a
// driver that restarts is only slow.
func (n *Network) ask(op wire.Op, to wire.Endpoint, reply any) (*channel.Stream, error) {
	for {
		n.mu.Lock()
		for n.session == nil || n.session.Err() != nil {
			n.attached.Wait()
		}
		session := n.session
		n.mu.Unlock()

		stream, err := session.Open(context.Background())
		if err != nil {
			continue
		}
		conn := wire.NewConn(stream)
		conn.Put(wire.TypeOp, []byte(op))
		conn.PutJSON(wire.TypeValue, to)
		if err = conn.Flush(); err == nil {
			err = conn.Value(reply, wire.MaxReply)
		}
		if err == nil {
			return stream, nil
		}
		_ = stream.Close()
		if session.Err() == nil {
			return nil, err
		}
	}
}

// carry takes a connection that was made to a name's address.
func (n *Network) carry(conn net.Conn, to wire.Endpoint) {
	stream, err := n.ask(wire.OpConnect, to, &struct{}{})
	if err != nil {
		relay.Reset(conn)
		return
	}
	relay.Join(conn, stream)
}

// accept serves each connection in a goroutine, until listener is closed.
func accept(listener net.Listener, serve func(net.Conn)) {
	for {
		switch conn, err := listener.Accept(); {
		case err == nil:
			go serve(conn)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(50 * time.Millisecond) // out of descriptors, and nothing says when that ends
		}
	}
}

// Dial answers the host's OpDial, and returns when the connection has ended. An error means that
// nothing listens on the port, and that no answer has been sent.
func Dial(conn *wire.Conn, stream *channel.Stream, to wire.Endpoint) error {
	// A server that binds "localhost" may get either family.
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		server, err := new(net.Dialer).DialTCP(stream.Context(), "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, to.Port))
		if err != nil {
			continue
		}
		conn.PutJSON(wire.TypeValue, struct{}{})
		_ = conn.Flush() // Join sees a failed stream
		relay.Join(server, stream)
		return nil
	}
	return &guest.Error{Kind: guest.KindNotFound, Message: fmt.Sprintf("nothing listens on port %d in the sandbox", to.Port)}
}

// shared makes sockets that leave their port open to the guest's own servers. gVisor lets a
// wildcard address and a specific one share a port if both sockets have one of these options, and
// gives each connection to the more specific.
var shared = net.ListenConfig{
	KeepAlive: -1,
	Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		controlErr := raw.Control(func(fd uintptr) {
			err = errors.Join(
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
		})
		return errors.Join(controlErr, err)
	},
}

// listenBeside leaves the port open to the guest's own servers. Linux needs a table for that. Without
// one that works, the port goes to whoever comes first.
func listenBeside(table steer.Table, at netip.AddrPort) (net.Listener, error) {
	if table != 0 {
		if listener, err := table.Listen(shared, at); err == nil {
			return listener, nil
		}
	}
	return shared.Listen(context.Background(), "tcp4", at.String())
}

func onlyLoopback() (bool, error) {
	devices, err := net.Interfaces()
	if err != nil {
		return false, err
	}
	alone := !slices.ContainsFunc(devices, func(d net.Interface) bool { return d.Flags&net.FlagLoopback == 0 })
	return alone && len(devices) > 0 && devices[0].Flags&net.FlagUp != 0, nil
}
