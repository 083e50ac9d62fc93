// Package agent is PID 1 of a sandbox: it runs commands and moves files for the host.
//
// It needs no program from the image, opens what it depends on at start, and has no timer running
// while it is idle. Commands belong to the agent, not to a session of the channel, so they outlive
// the host.
package agent

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"os/signal"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/agent/network"
	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/steer"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// Config holds the sandbox's limits. Zero is no limit.
type Config struct {
	MemoryMB  int
	Processes int
	// CgroupFD is an open cgroup v2 directory, with the memory and pids controllers, to start commands in.
	CgroupFD int
	// KernelLogFD is /dev/kmsg, opened not to block. It names the processes that are killed in that cgroup.
	KernelLogFD int
	// SteerFD is a table from package steer.
	SteerFD int
}

type agent struct {
	commands *table
	network  *network.Network
	watches  watches
	views    views
	opens    openWatch
}

// Run serves the host on stdin and stdout, and returns only if that fails. Its goroutines last as
// long as the process.
func Run(config Config) error {
	// Anywhere else, KillAll would reach processes that are not the sandbox's.
	if self, _ := os.Readlink("/proc/self"); os.Getpid() != 1 || self != "1" {
		return errors.New("must be PID 1 of a sandbox that has its own /proc")
	}
	null, err := syscall.Open(os.DevNull, syscall.O_RDWR|syscall.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("opening %s: %w", os.DevNull, err)
	}
	stream, err := takeStdio(null)
	if err != nil {
		return fmt.Errorf("taking over stdin and stdout: %w", err)
	}
	if err := becomeInit(config.Processes); err != nil {
		return err
	}
	marked, err := withholdCapabilities()
	if err != nil {
		return fmt.Errorf("keeping capabilities from commands (the agent must be built without cgo): %w", err)
	}
	proc, err := openProc()
	if err != nil {
		return err
	}
	a := &agent{commands: newTable(proc, marked, null)}
	if a.commands.cgroup, err = openCgroup(config.CgroupFD, config.KernelLogFD); err != nil {
		return err
	}
	if a.network, err = network.Start(steer.Table(config.SteerFD)); err != nil {
		return fmt.Errorf("starting the network: %w", err)
	}
	go a.commands.reap()
	if config.MemoryMB > 0 {
		guard := &memoryGuard{table: a.commands, limit: int64(config.MemoryMB) << 20}
		go guard.run()
	}
	return channel.Serve(stream, channel.Config{Version: uint32(guest.Version), MaxAccepted: channel.MaxStreams}, a.begin)
}

// begin is called for each new host, which may have just restored the sandbox.
func (a *agent) begin(session *channel.Session) {
	a.network.Attach(session)
	if err := addLoopbackAddress(); err != nil {
		fmt.Fprintln(os.Stderr, "paddock-guest: adding an address to lo:", err)
	}
	go func() {
		for {
			stream, err := session.Accept()
			if err != nil {
				return
			}
			go a.answer(stream)
		}
	}()
}

// request is one op that the host asked for.
type request struct {
	*wire.Conn
	// ctx is done when the host has given the call up, or has gone.
	ctx    context.Context
	stream *channel.Stream
	// view is nil unless the op is for the private view.
	view *view
}

// A handler reads a call's arguments and queues its answer. An error is sent as a refusal.
type handler func(*agent, *request) error

// handlers maps ops to their handlers.
type handlers map[wire.Op]handler

// allHandlers has one table for each subject. Each stands in the file of its handlers.
var allHandlers = []handlers{commandHandlers, fileHandlers, statHandlers, watchHandlers, openHandlers, privateHandlers, {wire.OpDial: with((*agent).dial)}}

func (*agent) dial(req *request, to wire.Endpoint) error {
	return network.Dial(req.Conn, req.stream, to)
}

// with makes a handler of a function that takes decoded arguments.
func with[Args any](serve func(*agent, *request, Args) error) handler {
	return func(a *agent, req *request) error {
		var args Args
		if err := req.Value(&args, wire.MaxValue); err != nil {
			return err
		}
		return serve(a, req, args)
	}
}

// replied is with for an op whose answer is one value.
func replied[Args any](serve func(*agent, *request, Args) (any, error)) handler {
	return with(func(a *agent, req *request, args Args) error {
		reply, err := serve(a, req, args)
		if err == nil {
			req.PutJSON(wire.TypeValue, reply)
		}
		return err
	})
}

// acked is with for an op that has nothing to return.
func acked[Args any](serve func(*agent, *request, Args) error) handler {
	return replied(func(a *agent, req *request, args Args) (any, error) { return struct{}{}, serve(a, req, args) })
}

func (a *agent) answer(stream *channel.Stream) {
	req := &request{Conn: wire.NewConn(stream), ctx: stream.Context(), stream: stream}
	if err := a.dispatch(req); err != nil {
		message := err.Error()
		req.PutJSON(wire.TypeError, wire.Error{Kind: string(kindOf(err)), Message: message[:min(len(message), 8<<10)]})
	}
	_ = req.Flush() // fails only if nobody waits for the answer
	// Closing before the host has would discard what it has not read yet.
	<-req.ctx.Done()
	_ = stream.Close()
}

func (a *agent) dispatch(req *request) error {
	if err := req.Expect(wire.TypeOp); err != nil {
		return err
	}
	name, err := req.Payload(nil, wire.MaxOp)
	if err != nil {
		return err
	}
	rest, private := strings.CutPrefix(string(name), string(guest.InPrivate))
	op := wire.Op(rest)
	at := slices.IndexFunc(allHandlers, func(table handlers) bool { return table[op] != nil })
	if at < 0 {
		return refuse(guest.KindInvalid, "%s %q", guest.UnknownOp, op)
	}
	serve := allHandlers[at][op]
	if !private {
		return serve(a, req)
	}
	if req.view, err = a.views.current(); err != nil {
		return err
	}
	// These enter the view themselves where they must. The others keep a thread there for as long as they take.
	if commandHandlers[op] != nil || privateHandlers[op] != nil {
		return serve(a, req)
	}
	return req.view.enter(func() error { return serve(a, req) })
}

func refuse(kind guest.Kind, format string, args ...any) error {
	return &guest.Error{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

func kindOf(err error) guest.Kind {
	if refusal, ok := errors.AsType[*guest.Error](err); ok {
		return refusal.Kind
	}
	if refusal, ok := errors.AsType[*wire.Error](err); ok {
		return guest.Kind(refusal.Kind)
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.ENOSPC, syscall.EDQUOT:
		return guest.KindNoSpace
	case syscall.EFBIG:
		return guest.KindTooLarge
	case syscall.EACCES, syscall.EPERM, syscall.EROFS, syscall.EBUSY:
		return guest.KindDenied
	case syscall.EINVAL, syscall.EISDIR, syscall.ENOTDIR, syscall.ELOOP, syscall.ENAMETOOLONG, syscall.EEXIST, syscall.ENOTEMPTY:
		return guest.KindInvalid
	}
	if errors.Is(err, fs.ErrNotExist) {
		return guest.KindNotFound
	}
	return guest.KindOther
}

// takeStdio moves the channel off descriptors 0 and 1, since programs made for containers write
// their logs to /proc/1/fd/1.
func takeStdio(null int) (io.ReadWriter, error) {
	var ends [2]*os.File
	for fd := range ends {
		moved, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 3)
		if err != nil {
			return nil, err
		}
		if err := unix.Dup3(null, fd, 0); err != nil {
			return nil, err
		}
		if err := unix.SetNonblock(moved, true); err != nil {
			return nil, err
		}
		ends[fd] = os.NewFile(uintptr(moved), "channel")
	}
	return struct {
		io.Reader
		io.Writer
	}{ends[0], ends[1]}, nil
}

// becomeInit sets up what the agent needs to survive, and what every command inherits from it.
func becomeInit(processes int) error {
	// Each further thread makes hand-overs between goroutines cost system calls, and counts
	// against root's processes.
	runtime.GOMAXPROCS(1)
	if err := dropSignals(); err != nil {
		return fmt.Errorf("catching signals: %w", err)
	}
	// A runtime may have leaked descriptors. A kernel too old for this call just passes them on.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	syscall.Umask(0o022)
	if err := os.Chdir("/"); err != nil {
		return err
	}
	if processes > 0 {
		limit := unix.Rlimit{Cur: uint64(processes), Max: uint64(processes)}
		if err := unix.Setrlimit(unix.RLIMIT_NPROC, &limit); err != nil {
			return fmt.Errorf("limiting processes to %d: %w", processes, err)
		}
	}
	// This hides the channel's descriptors in /proc/1.
	return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

// dropSignals catches every signal that can be caught, since gVisor does not shield PID 1 as Linux
// does. Ignoring them instead would be inherited by commands.
//
// Go keeps only the signals that it needs, since it spends a system call on each of those at every fork.
// The others get a copy of its settings, with a handler that is a bare return instruction.
func dropSignals() error {
	const maskSize, lastSignal, allThreads = 8, 64, syscall.Signal(33)
	kept := []os.Signal{unix.SIGCHLD, unix.SIGURG, unix.SIGSEGV, unix.SIGBUS, unix.SIGFPE, unix.SIGILL, unix.SIGTRAP, allThreads, unix.SIGKILL, unix.SIGSTOP}
	signal.Notify(make(chan os.Signal, 1), kept...)
	var action [4]uint64
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGUSR1), 0, uintptr(unsafe.Pointer(&action)), maskSize, 0, 0)
	action[0] = uint64(reflect.ValueOf(doNothing).Pointer())
	for sig := syscall.Signal(1); sig <= lastSignal && errno == 0; sig++ {
		if !slices.Contains(kept, os.Signal(sig)) {
			signal.Ignore(sig)
			_, _, errno = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&action)), 0, maskSize, 0, 0)
		}
	}
	if errno != 0 {
		return errno
	}
	return nil
}

//go:nosplit
func doNothing() {}

// addLoopbackAddress gives lo the address 127.0.0.2, which a restore loses. With 127.0.0.1 alone,
// getaddrinfo with AI_ADDRCONFIG concludes that there is no IPv4.
func addLoopbackAddress() error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	const loopbackIndex = 1
	request := struct {
		Header  unix.NlMsghdr
		Message unix.IfAddrmsg
		Local   unix.RtAttr
		Address [4]byte
	}{
		Header:  unix.NlMsghdr{Type: unix.RTM_NEWADDR, Flags: unix.NLM_F_REQUEST | unix.NLM_F_ACK | unix.NLM_F_CREATE | unix.NLM_F_EXCL},
		Message: unix.IfAddrmsg{Family: unix.AF_INET, Prefixlen: 8, Scope: unix.RT_SCOPE_HOST, Index: loopbackIndex},
		Local:   unix.RtAttr{Len: unix.SizeofRtAttr + 4, Type: unix.IFA_LOCAL},
		Address: [4]byte{127, 0, 0, 2},
	}
	request.Header.Len = uint32(binary.Size(request))
	message, err := binary.Append(nil, binary.NativeEndian, request)
	if err != nil {
		return err
	}
	if err := unix.Sendto(fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	var ack [256]byte
	if _, err := unix.Read(fd, ack[:]); err != nil {
		return err
	}
	errno := syscall.Errno(-int32(binary.NativeEndian.Uint32(ack[unix.SizeofNlMsghdr:])))
	if errno != 0 && errno != unix.EEXIST {
		return errno
	}
	return nil
}
