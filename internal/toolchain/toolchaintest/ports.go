package toolchaintest

import (
	"fmt"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

// Ports come from below the kernel's ephemeral range and Nomad's dynamic one, so that no
// listener on port 0 and no outgoing connection takes one while its server is down.
const firstPort, portCount = 10000, 10000

// Ports returns the first of n consecutive free loopback ports. Until the test ends no other
// caller gets any of them, in any process, whether or not something listens there.
func Ports(t testing.TB, n int) int {
	t.Helper()
	for range 1000 {
		first := firstPort + rand.IntN(portCount-n)
		claims := claim(first, n)
		if claims != nil {
			t.Cleanup(func() { closeAll(claims) })
			return first
		}
	}
	require.FailNow(t, "no free loopback ports")
	return 0
}

// claim reserves ports by binding abstract sockets named for them, which have the same scope as
// the ports and vanish with the process. It returns nil if any is taken.
func claim(first, n int) []net.Listener {
	var claims []net.Listener
	for port := first; port < first+n; port++ {
		l, err := net.Listen("unix", fmt.Sprintf("@paddock-test-port-%d", port))
		if err == nil {
			claims = append(claims, l)
		}
		if err != nil || !free(port) {
			closeAll(claims)
			return nil
		}
	}
	return claims
}

func free(port int) bool {
	udp, err := net.ListenPacket("udp", loopback(port))
	if err != nil {
		return false
	}
	udp.Close()
	tcp, err := net.Listen("tcp", loopback(port))
	if err != nil {
		return false
	}
	tcp.Close()
	return true
}

func closeAll(listeners []net.Listener) {
	for _, l := range listeners {
		l.Close()
	}
}

func loopback(port int) string { return fmt.Sprintf("127.0.0.1:%d", port) }
