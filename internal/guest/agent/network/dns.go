package network

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/paddock-rl/paddock/internal/guest/internal/steer"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// maxQueries is how many queries may wait for the host. More wait in the socket.
const maxQueries = 128

func (n *Network) serveDNS(socket net.PacketConn) {
	waiting := make(chan struct{}, maxQueries)
	packet := make([]byte, 1500)
	for {
		size, from, err := socket.ReadFrom(packet)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		var parser dnsmessage.Parser
		header, err := parser.Start(packet[:size])
		if err != nil || header.Response {
			continue
		}
		question, err := parser.Question()
		if err != nil {
			continue
		}
		waiting <- struct{}{}
		go func() {
			defer func() { <-waiting }()
			reply := dnsmessage.Message{
				Header:    dnsmessage.Header{ID: header.ID, Response: true, RecursionDesired: header.RecursionDesired, RecursionAvailable: true},
				Questions: []dnsmessage.Question{question},
			}
			reply.RCode, reply.Answers = n.resolve(question)
			if packed, err := reply.Pack(); err == nil {
				_, _ = socket.WriteTo(packed, from) // the asker may be gone
			}
		}()
	}
}

// resolve gives an allowed name one A record, with no time to live, and no record of another type.
func (n *Network) resolve(q dnsmessage.Question) (dnsmessage.RCode, []dnsmessage.Resource) {
	// Servers ask for their peers' names all the time, which is not worth a record on the host.
	if q.Type == dnsmessage.TypePTR {
		return dnsmessage.RCodeNameError, nil
	}
	host := strings.ToLower(strings.TrimSuffix(q.Name.String(), "."))
	var ports []uint16
	stream, err := n.ask(wire.OpLookup, wire.Endpoint{Host: host}, &ports)
	if err != nil {
		return dnsmessage.RCodeServerFailure, nil
	}
	_ = stream.Close()
	if len(ports) == 0 {
		return dnsmessage.RCodeNameError, nil
	}
	addr, err := n.names.open(host, ports)
	if err != nil {
		return dnsmessage.RCodeServerFailure, nil
	}
	if q.Type != dnsmessage.TypeA {
		return dnsmessage.RCodeSuccess, nil
	}
	return dnsmessage.RCodeSuccess, []dnsmessage.Resource{{
		Header: dnsmessage.ResourceHeader{Name: q.Name, Class: dnsmessage.ClassINET},
		Body:   &dnsmessage.AResource{A: addr.As4()},
	}}
}

// maxListeners bounds the agent's memory. Past it the names that were looked up longest ago are
// forgotten, and get new addresses when asked for again.
const maxListeners = 2048

// names gives each name an address of its own in 127.64.0.0/10, and listens there.
type names struct {
	carry func(net.Conn, wire.Endpoint)
	table steer.Table

	mu        sync.Mutex
	byName    map[string]*name
	issued    uint32 // addresses; the range is gone through before one is used again
	lookups   uint64
	listeners int
}

type name struct {
	addr      netip.Addr
	listeners map[uint16]net.Listener
	lastUse   uint64
}

// open returns host's address once all of ports are listened on. It fails if a server of the
// guest's holds one of them alone, since that server would get the connections.
func (n *names) open(host string, ports []uint16) (netip.Addr, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	entry := n.byName[host]
	if entry == nil {
		// The last byte is never 0 or 255, which some programs refuse.
		block := n.issued / 254
		addr := netip.AddrFrom4([4]byte{127, 64 | byte(block>>8)&63, byte(block), byte(n.issued%254) + 1})
		n.issued++
		entry = &name{addr: addr, listeners: map[uint16]net.Listener{}}
		n.byName[host] = entry
	}
	n.lookups++
	entry.lastUse = n.lookups
	defer n.trim()
	for _, port := range ports {
		if entry.listeners[port] != nil {
			continue
		}
		listener, err := listenBeside(n.table, netip.AddrPortFrom(entry.addr, port))
		if err != nil {
			return netip.Addr{}, err
		}
		entry.listeners[port] = listener
		n.listeners++
		go accept(listener, func(conn net.Conn) { n.carry(conn, wire.Endpoint{Host: host, Port: port}) })
	}
	return entry.addr, nil
}

// trim needs mu.
func (n *names) trim() {
	for max(n.listeners, len(n.byName)) > maxListeners && len(n.byName) > 1 {
		var oldest string
		for host, entry := range n.byName {
			if oldest == "" || entry.lastUse < n.byName[oldest].lastUse {
				oldest = host
			}
		}
		for _, listener := range n.byName[oldest].listeners {
			_ = listener.Close()
			n.listeners--
		}
		delete(n.byName, oldest)
	}
}

// hostAt returns the name that addr was given to, or "".
func (n *names) hostAt(addr netip.Addr) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	for host, entry := range n.byName {
		if entry.addr == addr {
			return host
		}
	}
	return ""
}
