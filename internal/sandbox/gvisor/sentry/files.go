package sentry

import (
	"fmt"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/lisafs"
	"gvisor.dev/gvisor/pkg/unet"
)

// serveDirectory stands in for runsc's gofer, and returns the socket that gVisor mounts dir through.
//
// gVisor works on a mount's files by itself, through the descriptor that it gets when it mounts it. It goes
// back to the server only for sockets of the host, and for extended attributes of symbolic links. Those
// requests are refused, so this server opens nothing and needs no system call of its own in the filter.
func serveDirectory(dir int) (int, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("make a socket for a mount: %w", err)
	}
	socket, err := unet.NewSocket(ends[0])
	if err != nil {
		return 0, err
	}
	server := lisafs.NewServer()
	connection, err := server.CreateConnection(socket, "/", lisafs.ConnectionOpts{}, &mountPoint{dir: dir})
	if err != nil {
		return 0, err
	}
	server.StartConnection(connection)
	return ends[1], nil
}

// mountPoint is a connection and its only file.
type mountPoint struct {
	// This is nil. The server calls none of its methods for the messages that are supported.
	lisafs.ControlFDImpl
	control lisafs.ControlFD
	dir     int
}

func (*mountPoint) SupportedMessages() []lisafs.MID { return []lisafs.MID{lisafs.Mount, lisafs.Close} }

func (*mountPoint) MaxMessageSize() uint32 { return 64 << 10 }

// Mount hands over the directory's descriptor. gVisor takes the root's attributes from that.
func (m *mountPoint) Mount(c *lisafs.Connection, node *lisafs.Node) (*lisafs.ControlFD, lisafs.Statx, int, error) {
	node.IncRef()
	m.control.Init(c, node, linux.S_IFDIR, m)
	return &m.control, lisafs.Statx{Mask: linux.STATX_TYPE, Mode: linux.S_IFDIR}, m.dir, nil
}

func (m *mountPoint) FD() *lisafs.ControlFD { return &m.control }

func (*mountPoint) Close() {}
