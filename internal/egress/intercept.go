package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
)

// tlsHandshake is the first byte that a TLS client sends.
const tlsHandshake = 0x16

// intercept serves a connection to a secret's host. It reads TLS, and plain HTTP if a secret asks
// for that. Anything else, such as SSH to the same host, passes untouched.
func (c *connection) intercept(guestConn, upstreamConn net.Conn, secrets []binding) {
	closeBoth := func() {
		_ = guestConn.Close()
		_ = upstreamConn.Close()
	}
	defer closeBoth()
	defer context.AfterFunc(c.ctx, closeBoth)()

	dialled := time.Now()
	fromGuest, fromUpstream := bufio.NewReader(guestConn), bufio.NewReader(upstreamConn)
	guest, upstream := &replayed{guestConn, fromGuest}, &replayed{upstreamConn, fromUpstream}
	// Whoever speaks first wakes the wait for the other.
	var listening sync.WaitGroup
	var upstreamErr error
	listening.Go(func() {
		_, upstreamErr = fromUpstream.Peek(1)
		_ = guestConn.SetReadDeadline(time.Unix(1, 0))
	})
	first, guestErr := fromGuest.Peek(1)
	_ = upstreamConn.SetReadDeadline(time.Unix(1, 0))
	listening.Wait()
	_ = guestConn.SetReadDeadline(time.Time{})
	_ = upstreamConn.SetReadDeadline(time.Time{})

	plain := slices.DeleteFunc(slices.Clone(secrets), func(s binding) bool { return !s.AllowPlainHTTP })
	switch guestFirst := guestErr == nil && upstreamErr != nil; {
	case guestFirst && first[0] == tlsHandshake:
		if secure, err := c.endTLS(guest); err != nil {
			c.note(err)
		} else {
			c.serveHTTP(secure, "https", secrets, &firstConn{conn: upstream, dialled: dialled})
		}
	case guestFirst && len(plain) > 0 && startsHTTP(fromGuest):
		c.serveHTTP(guest, "http", plain, &firstConn{conn: upstream, dialled: dialled})
	default:
		var copies sync.WaitGroup
		copies.Go(func() {
			_, _ = io.Copy(upstream, guest)
			_ = upstream.CloseWrite()
		})
		if _, err := io.Copy(guest, upstream); err != nil {
			c.cancel(err)
		}
		_ = guest.CloseWrite()
		copies.Wait()
	}
}

// startsHTTP reports whether r begins with a method of HTTP/1 and a space.
func startsHTTP(r *bufio.Reader) bool {
	const longestMethod = 20
	for n := 1; n <= longestMethod; n++ {
		start, err := r.Peek(n)
		if err != nil {
			return false
		}
		if last := start[n-1]; last < 'A' || last > 'Z' {
			return last == ' ' && n > 1 && string(start) != "PRI "
		}
	}
	return false
}

// endTLS answers the guest as the host that was allowed, whatever name it asks for.
func (c *connection) endTLS(guest net.Conn) (*tls.Conn, error) {
	leaf, err := c.gate.pool.options.Authority.Leaf(c.host.String())
	if err == nil {
		err = c.gate.pool.ensureRoots()
	}
	if err != nil {
		c.disturb(DisturbedSecretUnavailable, err)
		return nil, err
	}
	secure := tls.Server(guest, &tls.Config{
		Certificates: []tls.Certificate{*leaf}, NextProtos: []string{"h2", "http/1.1"},
		MinVersion: tls.VersionTLS12, SessionTicketsDisabled: true,
	})
	if err := secure.HandshakeContext(c.ctx); err != nil {
		return nil, fmt.Errorf("TLS with the sandbox failed; its program may not trust the cluster's root: %w", err)
	}
	return secure, nil
}

// socketPair is a net.Pipe that buffers and can be half-closed.
func socketPair() (net.Conn, net.Conn, error) {
	syscall.ForkLock.RLock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fds[0])
		syscall.CloseOnExec(fds[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, fmt.Errorf("making a socket pair: %w", err)
	}
	a, b := os.NewFile(uintptr(fds[0]), "egress"), os.NewFile(uintptr(fds[1]), "egress")
	defer a.Close()
	defer b.Close()
	near, err := net.FileConn(a)
	if err != nil {
		return nil, nil, err
	}
	far, err := net.FileConn(b)
	if err != nil {
		_ = near.Close()
		return nil, nil, err
	}
	return near, far, nil
}
