package network

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/internal/steer"
)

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
