// Package agent is PID 1 of a sandbox: it runs commands and moves files for the host.
//
// It needs no program from the image, opens what it depends on at start, and has no timer running
// while it is idle. Commands belong to the agent, not to a session of the channel, so they outlive
// the host.
package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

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
	proc, err := openProc()
	if err != nil {
		return err
	}
	a := &agent{commands: newTable(proc, null)}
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
}

// A handler reads a call's arguments and queues its answer. An error is sent as a refusal.
type handler func(*agent, *request) error

// handlers maps ops to their handlers.
type handlers map[wire.Op]handler

// allHandlers has one table for each subject. Each stands in the file of its handlers.
var allHandlers = []handlers{commandHandlers, fileHandlers, statHandlers, watchHandlers, {wire.OpDial: with((*agent).dial)}}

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

// acked is with for an op that has nothing to return.
func acked[Args any](serve func(*agent, *request, Args) error) handler {
	return with(func(a *agent, req *request, args Args) error {
		if err := serve(a, req, args); err != nil {
			return err
		}
		req.Put(wire.TypeValue, []byte("{}"))
		return nil
	})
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
	op, err := req.Payload(nil, wire.MaxOp)
	if err != nil {
		return err
	}
	for _, table := range allHandlers {
		if serve, ok := table[wire.Op(op)]; ok {
			return serve(a, req)
		}
	}
	return refuse(guest.KindInvalid, "the agent has no op %q", op)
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
