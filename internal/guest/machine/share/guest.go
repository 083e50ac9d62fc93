// Package share mounts directories of the host in a microVM: it turns the kernel's FUSE requests into
// those of package wire.
//
// Nothing is cached past the kernel's next look at a file, since a restored copy may find other files in a
// mount than its snapshot did. While no host answers, calls wait, and are sent again to the next one.
package share

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

// Guest is the guest's end of the share port. It is safe for concurrent use.
type Guest struct {
	spool string
	turns chan struct{} // one for each request under way

	mu      sync.Mutex
	changed sync.Cond
	session *channel.Session // nil before the first host
	idle    []*conn          // of session
	ended   bool
}

// conn is a stream with its buffers.
type conn struct {
	session *channel.Session
	stream  *channel.Stream
	wire.Codec
}

// NewGuest returns a guest with no mounts. A file that loses its last name while it is open moves to
// the directory spool, where it has no name either.
func NewGuest(spool string) *Guest {
	g := &Guest{spool: spool, turns: make(chan struct{}, wire.MaxStreams)}
	g.changed.L = &g.mu
	return g
}

// Serve talks to one host after another until port fails. From then on every call in a mount fails.
func (g *Guest) Serve(port io.ReadWriter) error {
	err := channel.Serve(port, channel.Config{Version: wire.Version}, g.use)
	g.use(nil)
	return err
}

func (g *Guest) use(session *channel.Session) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.session, g.idle, g.ended = session, nil, session == nil
	g.changed.Broadcast()
}

// Mount shows the host's mount with this index at dir, until that is unmounted. It needs no host.
//
// This process answers for the files there, and so must not open one with package os: Go's poller
// would wait for the answer while it keeps the answer from being given.
func (g *Guest) Mount(index int, dir string, readOnly bool) error {
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("volumes need a kernel with FUSE: open /dev/fuse: %w", err)
	}
	flags := uintptr(unix.MS_NOSUID | unix.MS_NODEV)
	if readOnly {
		flags |= unix.MS_RDONLY
	}
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read=%d", device, wire.MaxData)
	if err := unix.Mount("paddock", dir, "fuse", flags, options); err != nil {
		_ = unix.Close(device)
		return &os.PathError{Op: "mount", Path: dir, Err: err}
	}
	server, err := fuse.NewServer(newMount(g, uint32(index)), "/dev/fd/"+strconv.Itoa(device), &fuse.MountOptions{
		MaxWrite: wire.MaxData, MaxBackground: wire.MaxStreams,
		DisableXAttrs: true, DisableReadDirPlus: true, DisableSplice: true,
	})
	if err != nil {
		_ = unix.Unmount(dir, unix.MNT_DETACH)
		return fmt.Errorf("serve %s: %w", dir, err)
	}
	go server.Serve()
	return nil
}

// call sends a request until a host replies. The reply's Data is appended to buf.
// It cannot be interrupted, since few programs expect that of a file.
func (g *Guest) call(request wire.Request, buf []byte) (wire.Reply, error) {
	if len(request.Path) > wire.MaxPath {
		return wire.Reply{}, unix.ENAMETOOLONG
	}
	g.turns <- struct{}{}
	defer func() { <-g.turns }()
	for ; ; request.Again = true {
		c, err := g.take()
		if err != nil {
			return wire.Reply{}, err
		}
		var reply wire.Reply
		if err = c.WriteRequest(&request); err == nil {
			reply, err = c.ReadReply()
		}
		if err != nil {
			_ = c.stream.Close()
			if c.session.Err() == nil {
				return wire.Reply{}, err
			}
			continue
		}
		reply.Data = append(buf, reply.Data...)
		g.put(c)
		if reply.Errno != 0 {
			return reply, unix.Errno(reply.Errno)
		}
		return reply, nil
	}
}

// take returns a stream that nobody else uses, once there is a host.
func (g *Guest) take() (*conn, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for ; !g.ended; g.changed.Wait() {
		if g.session == nil || g.session.Err() != nil {
			continue
		}
		if n := len(g.idle); n > 0 {
			c := g.idle[n-1]
			g.idle = g.idle[:n-1]
			return c, nil
		}
		// This waits for no peer, and fails only with the session.
		if stream, err := g.session.Open(context.Background()); err == nil {
			return &conn{g.session, stream, wire.Codec{Stream: stream}}, nil
		}
	}
	return nil, unix.ENOTCONN
}

func (g *Guest) put(c *conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if c.session == g.session {
		g.idle = append(g.idle, c)
	}
}
