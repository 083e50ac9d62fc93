package qemu

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

// A serial port is two FIFOs, so the guest never sees the host come or go. QEMU fixes the suffixes.
const (
	toSuffix   = ".in"
	fromSuffix = ".out"
)

// links are the files in a sandbox's directory through which the host reaches QEMU: the FIFOs of the serial ports,
// and the socket of the monitor.
type links struct {
	dir   string
	ports []string
	// gate is shut while a snapshot is taken; see port.
	gate sync.RWMutex
}

// newLinks leaves out the port for volumes where it has no use, since each port takes 4 MB of the guest's memory.
func newLinks(dir string, volumes bool) *links {
	l := &links{dir: dir, ports: []string{control.PortAgent, control.PortControl}}
	if volumes {
		l.ports = append(l.ports, control.PortShare)
	}
	return l
}

func (l *links) path(name string) string { return filepath.Join(l.dir, name) }

// create makes the files, and gives QEMU's ends to m.
func (l *links) create(m *machine) error {
	listener, err := l.listenMonitor()
	if err != nil {
		return err
	}
	m.addMonitor(listener)
	for _, name := range l.ports {
		to, err := state.MakeFIFO(l.path(name + toSuffix))
		if err != nil {
			return err
		}
		from, err := state.MakeFIFO(l.path(name + fromSuffix))
		if err != nil {
			return errors.Join(err, to.Close())
		}
		m.addPort(name, to, from)
	}
	return nil
}

// port is the host's end of a serial port.
//
// QEMU moves a port's bytes in and out of the guest's memory even while the machine is stopped, which
// would set a snapshot's memory at odds with its devices. So each system call passes a gate, which a
// snapshot shuts. A call that waits for the guest does not hold the gate.
type port struct {
	from, to *os.File
	gate     *sync.RWMutex
}

func (l *links) openPort(name string) (*port, error) {
	from, to, err := state.OpenFIFOs(l.path(name+fromSuffix), l.path(name+toSuffix))
	if err != nil {
		return nil, err
	}
	return &port{from: from, to: to, gate: &l.gate}, nil
}

func (p *port) Read(buf []byte) (int, error) {
	n, err := p.move(p.from, syscall.RawConn.Read, unix.Read, buf)
	if n == 0 && err == nil && len(buf) > 0 {
		return 0, io.EOF
	}
	return n, err
}

func (p *port) Write(buf []byte) (written int, err error) {
	for written < len(buf) && err == nil {
		var n int
		n, err = p.move(p.to, syscall.RawConn.Write, unix.Write, buf[written:])
		written += n
	}
	return written, err
}

// move repeats call, each time that await finds f ready, until it would not block.
func (p *port) move(f *os.File, await func(syscall.RawConn, func(uintptr) bool) error, call func(int, []byte) (int, error), buf []byte) (n int, err error) {
	conn, err := f.SyscallConn()
	if err != nil {
		return 0, err
	}
	if waitErr := await(conn, func(fd uintptr) bool {
		p.gate.RLock()
		defer p.gate.RUnlock()
		n, err = call(int(fd), buf)
		return !errors.Is(err, unix.EAGAIN)
	}); waitErr != nil {
		return 0, waitErr
	}
	return max(n, 0), err
}

func (p *port) SetDeadline(t time.Time) error {
	return errors.Join(p.from.SetDeadline(t), p.to.SetDeadline(t))
}

func (p *port) Close() error { return errors.Join(p.from.Close(), p.to.Close()) }

// backlog returns how many bytes each FIFO holds. With the gate shut, that changes only if QEMU moves some.
func (l *links) backlog() (counts []int, err error) {
	for _, name := range l.ports {
		for _, path := range []string{l.path(name + toSuffix), l.path(name + fromSuffix)} {
			fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
			if err != nil {
				return nil, &os.PathError{Op: "open", Path: path, Err: err}
			}
			n, err := unix.IoctlGetInt(fd, unix.TIOCINQ)
			if err := errors.Join(err, unix.Close(fd)); err != nil {
				return nil, err
			}
			counts = append(counts, n)
		}
	}
	return counts, nil
}

// atMonitor gives use the address of the monitor's socket. That goes through a descriptor, since an
// address holds only 108 bytes.
func (l *links) atMonitor(use func(*net.UnixAddr) error) error {
	dir, err := os.Open(l.dir)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	return use(&net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), monitorSocket)})
}

// listenMonitor returns QEMU's end. A caller can connect at once, and waits there until QEMU is up.
func (l *links) listenMonitor() (f *os.File, err error) {
	err = l.atMonitor(func(address *net.UnixAddr) error {
		listener, err := net.ListenUnix("unix", address)
		if err != nil {
			return err
		}
		defer func() { _ = listener.Close() }()
		listener.SetUnlinkOnClose(false)
		f, err = listener.File()
		return err
	})
	return f, err
}

func (l *links) dialMonitor() (conn *net.UnixConn, err error) {
	err = l.atMonitor(func(address *net.UnixAddr) (err error) {
		conn, err = net.DialUnix("unix", nil, address)
		return err
	})
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, state.ErrDead
	}
	return conn, err
}
