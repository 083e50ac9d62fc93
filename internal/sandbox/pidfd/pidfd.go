// Package pidfd signals, awaits and reaps host processes that need not be our children.
//
// A handle never comes to mean another process when a pid is reused, and waiting on it holds no thread.
package pidfd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/procstat"
)

// ErrGone says that a process has exited and been reaped.
var ErrGone = errors.New("the process is gone")

// Identity names one process for all time, so it may be stored.
type Identity struct {
	PID int `json:"pid"`
	// Started is in clock ticks since Boot began.
	Started uint64 `json:"started"`
	Boot    string `json:"boot"`
}

// Process is a handle on a process.
type Process struct {
	identity Identity
	file     *os.File
	conn     syscall.RawConn
}

var bootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(bytes.TrimSpace(id)), err
})

// Open returns the process that has the pid now, or ErrGone.
func Open(pid int) (*Process, error) {
	boot, err := bootID()
	if err != nil {
		return nil, err
	}
	fd, err := unix.PidfdOpen(pid, 0)
	// The last two say, in different kernels, that the pid has passed to a thread.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, ErrGone
	}
	if err != nil {
		return nil, fmt.Errorf("open process %d (needs Linux 5.4): %w", pid, err)
	}
	// Go's poller takes only descriptors that do not block.
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	p := &Process{identity: Identity{PID: pid, Boot: boot}, file: os.NewFile(uintptr(fd), "pidfd")}
	if p.conn, err = p.file.SyscallConn(); err == nil {
		p.identity.Started, err = startTime(pid)
	}
	if err == nil {
		// If the process still exists, the start time that was read is its own.
		err = p.Signal(0)
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Find returns the process with the identity, or ErrGone.
func Find(id Identity) (*Process, error) {
	p, err := Open(id.PID)
	if err != nil {
		return nil, err
	}
	if p.identity != id {
		p.Close()
		return nil, ErrGone
	}
	return p, nil
}

func startTime(pid int) (uint64, error) {
	stat, err := procstat.Read("/proc/" + strconv.Itoa(pid))
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return 0, ErrGone
	}
	return stat.Started, err
}

// Identity returns what Find needs.
func (p *Process) Identity() Identity { return p.identity }

// Signal sends a signal, or returns ErrGone.
func (p *Process) Signal(signal unix.Signal) error {
	var sent error
	if err := p.conn.Control(func(fd uintptr) { sent = unix.PidfdSendSignal(int(fd), signal, nil, 0) }); err != nil {
		return err
	}
	if errors.Is(sent, unix.ESRCH) {
		return ErrGone
	}
	return sent
}

// Kill sends SIGKILL. That the process has gone is no error.
func (p *Process) Kill() error {
	if err := p.Signal(unix.SIGKILL); !errors.Is(err, ErrGone) {
		return err
	}
	return nil
}

// Wait returns once the process has exited, and reaps it if it is our child. It must not be used on
// a child of os/exec, whose status it would take, nor by two goroutines at once.
func (p *Process) Wait(ctx context.Context) error {
	if err := p.file.SetReadDeadline(time.Time{}); err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { _ = p.file.SetReadDeadline(time.Unix(1, 0)) })
	defer stop()
	err := p.conn.Read(func(fd uintptr) bool {
		if !exited(fd) {
			return false
		}
		// This fails only if the process is another's child, or has been reaped.
		_ = unix.Waitid(unix.P_PIDFD, int(fd), new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WALL, nil)
		return true
	})
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// Exited reports whether Wait would return at once.
func (p *Process) Exited() (done bool) {
	_ = p.conn.Control(func(fd uintptr) { done = exited(fd) })
	return done
}

func exited(fd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// Close lets go of the handle, and does nothing to the process.
func (p *Process) Close() { _ = p.file.Close() }
