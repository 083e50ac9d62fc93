package gvisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/sandbox/internal/state"
)

const controlLimit = time.Minute

// Sleep stops the sentry, whose polling loop costs a few percent of a core even when it is paused.
// The stubs are never stopped or frozen: the sentry takes that for their death. A guest process that
// spins makes no call to the sentry, so a busy guest is paused first.
func (b *box) Sleep(busy bool) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	err := b.alive()
	if err == nil && busy && !b.paused {
		if err = b.wake(); err == nil {
			b.Asleep.Store(true) // Wake must undo even a pause that timed out.
			err = b.setPaused(true)
		}
	}
	if err == nil {
		b.Asleep.Store(true)
		err = state.Signal(b.sentry, unix.SIGSTOP)
	}
	if err != nil {
		return fmt.Errorf("put sandbox %s to sleep: %w", b.ID, err)
	}
	return nil
}

// wake requires b.Still.
func (b *box) wake() error {
	if err := b.alive(); err != nil || !b.Asleep.Load() {
		return err
	}
	if err := state.Signal(b.sentry, unix.SIGCONT); err != nil {
		return err
	}
	if b.paused {
		if err := b.setPaused(false); err != nil {
			return err
		}
	}
	b.Asleep.Store(false)
	return nil
}

// setPaused calls the sentry's control socket, which is fifty times quicker than starting runsc.
//
// The sentry counts pauses and cannot be asked for the count, so a mark on disk tells the next process.
// Should we die between the mark and the call, the mark is there without a pause, and Adopt's resume
// crashes the sentry. That is blamed on us, as a guest left frozen would not be.
func (b *box) setPaused(paused bool) error {
	conn, err := b.dialControl()
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	method := "containerManager.Resume"
	if paused {
		method = "containerManager.Pause"
		if err := os.WriteFile(b.Path(pausedMark), nil, 0o600); err != nil {
			return err
		}
	}
	if _, err = fmt.Fprintf(conn, `{"method":%q,"arg":null}`, method); err == nil {
		b.paused = paused
	}
	if !b.paused {
		err = errors.Join(err, os.Remove(b.Path(pausedMark)))
	}
	var reply struct {
		Success bool
		Err     string
	}
	if err == nil {
		err = json.NewDecoder(io.LimitReader(conn, 64<<10)).Decode(&reply)
	}
	if err == nil && !reply.Success {
		err = errors.New(state.OneLine(reply.Err))
	}
	// The sentry hangs up only by dying.
	if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) {
		return state.ErrDead
	}
	if err != nil {
		return fmt.Errorf("call %s: %w", method, err)
	}
	return nil
}

// dialControl goes through a descriptor, since a socket's address holds only 108 bytes.
func (b *box) dialControl() (net.Conn, error) {
	fd, err := unix.Open(b.Path("runsc-"+b.ID+".sock"), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	deadline := time.Now().Add(controlLimit)
	dialer := net.Dialer{Deadline: deadline}
	conn, err := dialer.DialContext(b.Attached, "unix", fmt.Sprintf("/proc/self/fd/%d", fd))
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, state.ErrDead
	}
	if err != nil {
		return nil, err
	}
	if err := conn.SetDeadline(deadline); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}
