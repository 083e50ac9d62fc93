// Package steer lets the agent listen on an address and a port under Linux without binding that port.
//
// The agent listens wherever an allowed name leads, on ports such as 80. gVisor lets a guest's own server
// take such a port on 0.0.0.0 as well, and Linux does not. So there the agent's sockets bind another
// port, and a BPF program hands them the connections.
package steer

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/internal/bpf"
)

const (
	// boundPort is kept for experiments by RFC 4727, so no server wants it.
	boundPort  = 1021
	maxSockets = 8192
)

// Table is a descriptor of the BPF map from addresses and ports to sockets.
type Table int

// key is what the program puts together from a connection's destination.
type key struct {
	addr [4]byte
	port uint32
}

// Install makes a table, and has the caller's network namespace consult it until the caller exits. It needs
// every capability. Listen needs none from Linux 5.19 on.
func Install() (Table, error) {
	table, err := bpf.Call(unix.BPF_MAP_CREATE, &struct{ kind, keySize, valueSize, entries uint32 }{
		unix.BPF_MAP_TYPE_SOCKHASH, uint32(unsafe.Sizeof(key{})), 8, maxSockets,
	})
	if err != nil {
		return 0, fmt.Errorf("make a BPF map: %w", err)
	}
	if err := bpf.Attach(unix.BPF_PROG_TYPE_SK_LOOKUP, unix.BPF_SK_LOOKUP, program(table), "/proc/self/ns/net"); err != nil {
		_ = unix.Close(table)
		return 0, fmt.Errorf("attach a BPF program: %w", err)
	}
	return Table(table), nil
}

// program gives a connection to the table's socket for its destination, and leaves any other to the kernel.
func program(table int) []bpf.Instruction {
	const (
		move      = unix.BPF_ALU64 | unix.BPF_MOV | unix.BPF_X
		set       = unix.BPF_ALU64 | unix.BPF_MOV | unix.BPF_K
		add       = unix.BPF_ALU64 | unix.BPF_ADD | unix.BPF_K
		load      = unix.BPF_LDX | unix.BPF_MEM | unix.BPF_W
		store     = unix.BPF_STX | unix.BPF_MEM | unix.BPF_W
		setWide   = unix.BPF_LD | unix.BPF_IMM | unix.BPF_DW
		skipIfNil = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		call      = unix.BPF_JMP | unix.BPF_CALL
		exit      = unix.BPF_JMP | unix.BPF_EXIT

		// Registers. Arguments go in 1 to 3, and a call keeps those from 6 up.
		result, lookup, socket, stack = 0, 6, 7, 10
		// Offsets in a struct bpf_sk_lookup.
		localAddr, localPort = 40, 60
		// The kernel's helpers, and a verdict.
		mapLookup, release, assign, pass = 1, 86, 124, 1
	)
	return []bpf.Instruction{
		bpf.Op(move, lookup, 1, 0, 0),
		bpf.Op(load, 2, lookup, localAddr, 0),
		bpf.Op(store, stack, 2, -8, 0),
		bpf.Op(load, 2, lookup, localPort, 0),
		bpf.Op(store, stack, 2, -4, 0),
		bpf.Op(setWide, 1, unix.BPF_PSEUDO_MAP_FD, 0, int32(table)),
		{}, // The one before takes two places.
		bpf.Op(move, 2, stack, 0, 0),
		bpf.Op(add, 2, 0, 0, -8),
		bpf.Op(call, 0, 0, 0, mapLookup),
		bpf.Op(skipIfNil, result, 0, 7, 0),

		bpf.Op(move, socket, result, 0, 0),
		bpf.Op(move, 1, lookup, 0, 0),
		bpf.Op(move, 2, socket, 0, 0),
		bpf.Op(set, 3, 0, 0, unix.BPF_SK_LOOKUP_F_NO_REUSEPORT),
		bpf.Op(call, 0, 0, 0, assign), // refuses a datagram
		bpf.Op(move, 1, socket, 0, 0),
		bpf.Op(call, 0, 0, 0, release),

		bpf.Op(set, result, 0, 0, pass),
		bpf.Op(exit, 0, 0, 0, 0),
	}
}

// Listen accepts TCP connections to an IPv4 address and port, until the listener is closed. config must
// set SO_REUSEPORT.
func (t Table) Listen(config net.ListenConfig, at netip.AddrPort) (net.Listener, error) {
	config.SetMultipathTCP(false) // A map holds no such socket.
	listener, err := config.Listen(context.Background(), "tcp4", netip.AddrPortFrom(at.Addr(), boundPort).String())
	if err != nil {
		return nil, err
	}
	raw, err := listener.(syscall.Conn).SyscallConn()
	if err == nil {
		controlErr := raw.Control(func(fd uintptr) {
			value := binary.NativeEndian.AppendUint64(nil, uint64(fd))
			_, err = bpf.Call(unix.BPF_MAP_UPDATE_ELEM, &struct {
				table, _   uint32
				key, value unsafe.Pointer
			}{table: uint32(t), key: unsafe.Pointer(&key{at.Addr().As4(), uint32(at.Port())}), value: unsafe.Pointer(&value[0])})
		})
		err = errors.Join(controlErr, err)
	}
	if err != nil {
		_ = listener.Close()
		return nil, fmt.Errorf("steer %v: %w", at, err)
	}
	return listener, nil
}
