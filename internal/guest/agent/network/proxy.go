package network

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest/internal/relay"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

const maxHead = 64 << 10

// proxy serves one request to the explicit HTTP proxy. It reads no more of HTTP than the head,
// since net/http would double the size of the agent.
func (n *Network) proxy(conn net.Conn) {
	reader := bufio.NewReader(io.LimitReader(conn, maxHead))
	to, head, err := readRequest(reader)
	if err != nil {
		refuse(conn, "400 Bad Request", err)
		return
	}
	// Some clients resolve a name themselves, and then ask the proxy for the address.
	if addr, err := netip.ParseAddr(to.Host); err == nil {
		to.Host = cmp.Or(n.names.hostAt(addr), to.Host)
	}
	stream, err := n.ask(wire.OpConnect, to, &struct{}{})
	if err != nil {
		status := "502 Bad Gateway"
		if strings.HasPrefix(err.Error(), "refused") {
			status = "403 Forbidden"
		}
		refuse(conn, status, err)
		return
	}
	if head == nil {
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
	}
	early, _ := reader.Peek(reader.Buffered())
	_, _ = stream.Write(append(head, early...)) // Join sees a failure of either write
	relay.Join(conn, stream)
}

// readRequest returns where a request goes, and the head to send there, which is nil for CONNECT.
func readRequest(reader *bufio.Reader) (wire.Endpoint, []byte, error) {
	var lines []string
	for {
		line, err := reader.ReadString('\n')
		if err != nil {
			return wire.Endpoint{}, nil, fmt.Errorf("the request's head is cut short or longer than %d bytes", maxHead)
		}
		line = strings.TrimRight(line, "\r\n")
		if line != "" {
			lines = append(lines, line)
		} else if len(lines) > 0 {
			break
		}
	}
	words := strings.Fields(lines[0])
	if len(words) != 3 {
		return wire.Endpoint{}, nil, errors.New("this is not an HTTP request")
	}
	method, target, version := words[0], words[1], words[2]
	if method == "CONNECT" {
		to, err := parseAuthority(target, "443")
		return to, nil, err
	}
	scheme, authority, _ := strings.Cut(target, "://")
	if !strings.EqualFold(scheme, "http") {
		return wire.Endpoint{}, nil, errors.New("this proxy takes CONNECT, and requests for http:// URLs")
	}
	path := "/"
	if at := strings.IndexAny(authority, "/?"); at >= 0 {
		authority, path = authority[:at], "/"+strings.TrimPrefix(authority[at:], "/")
	}
	authority = authority[strings.LastIndex(authority, "@")+1:]
	to, err := parseAuthority(authority, "80")

	// The client's next request may be for another host, so this connection must be its last.
	connection := "close"
	fields := slices.DeleteFunc(lines[1:], func(line string) bool {
		name, _, _ := strings.Cut(strings.ToLower(line), ":")
		if name == "upgrade" {
			connection = "Upgrade, close"
		}
		return name == "host" || name == "connection" || name == "keep-alive" || strings.HasPrefix(name, "proxy-")
	})
	head := fmt.Appendf(nil, "%s %s %s\r\nHost: %s\r\nConnection: %s\r\n", method, path, version, authority, connection)
	for _, field := range fields {
		head = append(head, field+"\r\n"...)
	}
	return to, append(head, "\r\n"...), err
}

func parseAuthority(authority, defaultPort string) (wire.Endpoint, error) {
	host, portText, err := net.SplitHostPort(authority)
	if err != nil {
		host, portText, err = net.SplitHostPort(authority + ":" + defaultPort)
	}
	port, portErr := strconv.ParseUint(portText, 10, 16)
	// The host ends the session over an Endpoint that is too long.
	if err != nil || portErr != nil || host == "" || len(host) > 255 {
		return wire.Endpoint{}, fmt.Errorf("%.300q is not a host and a port", authority)
	}
	return wire.Endpoint{Host: host, Port: uint16(port)}, nil
}

func refuse(conn net.Conn, status string, why error) {
	defer conn.Close()
	body := "paddock: " + why.Error() + "\n"
	_, _ = fmt.Fprintf(conn, "HTTP/1.1 %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s", status, len(body), body)
	// Closing with input unread would reset the connection, and the reply with it.
	if tcp, ok := conn.(*net.TCPConn); ok && tcp.CloseWrite() == nil {
		_, _ = io.CopyN(io.Discard, conn, 1<<20)
	}
}
