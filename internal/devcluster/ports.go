package devcluster

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
)

// Ports come from below the kernel's range for outgoing connections and Nomad's for jobs, so that
// nothing takes one by chance while its owner is down.
const (
	firstPort = 10000
	portCount = 10000
)

// ports reserves loopback ports against other clusters. A reservation is an abstract Unix socket,
// which has the same scope as the port and goes away with this process. Package toolchaintest
// reserves its servers' ports under the same names.
type ports struct {
	mu       sync.Mutex
	reserved []io.Closer
}

// take reserves count free ports in a row, and returns the first.
func (p *ports) take(count int) (int, error) { return p.retake(0, count) }

// retake is take, but starts at first if those ports are free.
func (p *ports) retake(first, count int) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var err error
	for try := range 200 {
		if try > 0 || first < firstPort {
			first = firstPort + rand.IntN(portCount-count)
		}
		var held []io.Closer
		if held, err = reserveRange(first, count); err == nil {
			p.reserved = append(p.reserved, held...)
			return first, nil
		}
	}
	return 0, fmt.Errorf("find %d free ports from %d to %d: %w", count, firstPort, firstPort+portCount-1, err)
}

func (p *ports) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	closeAll(p.reserved)
	p.reserved = nil
}

func reserveRange(first, count int) (held []io.Closer, err error) {
	for port := first; port < first+count; port++ {
		reservation, err := net.Listen("unix", "@paddock-test-port-"+strconv.Itoa(port))
		if err == nil {
			held = append(held, reservation)
			err = checkFree(port)
		}
		if err != nil {
			closeAll(held)
			return nil, err
		}
	}
	return held, nil
}

// checkFree tries UDP too, which gossip uses.
func checkFree(port int) error {
	tcp, err := net.Listen("tcp4", hostPort(loopback, port))
	if err != nil {
		return err
	}
	defer tcp.Close()
	udp, err := net.ListenPacket("udp4", hostPort(loopback, port))
	if err != nil {
		return err
	}
	return udp.Close()
}

func closeAll(closers []io.Closer) {
	for _, closer := range closers {
		_ = closer.Close()
	}
}

const loopback = "127.0.0.1"

func hostPort(host string, port int) string {
	return net.JoinHostPort(host, strconv.Itoa(port))
}
