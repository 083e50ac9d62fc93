package network

import (
	"errors"
	"net"
	"strings"

	"golang.org/x/net/dns/dnsmessage"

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
