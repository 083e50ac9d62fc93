package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

const controlLimit = time.Minute

// callSentry calls a method that has no argument but files, in gVisor's protocol of JSON over a socket.
// It returns state.ErrDead if the sentry has gone.
func callSentry(ctx context.Context, socket, method string, files ...*os.File) error {
	return callSentryWith(ctx, socket, method, "{}", files...)
}

// callSentryWith is callSentry with an argument, which is JSON.
func callSentryWith(ctx context.Context, socket, method, arg string, files ...*os.File) error {
	err := exchange(ctx, socket, method, arg, files, nil)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		err = ctx.Err()
	case hungUp(err):
		return state.ErrDead
	}
	return fmt.Errorf("call %s: %w", method, err)
}

// hungUp reports whether a sentry has closed its end of a socket, which it does only by dying.
func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNREFUSED)
}

// refusal is the error with which a sentry has answered a call.
type refusal string

func (r refusal) Error() string { return string(r) }

// exchange decodes the call's result into result, unless that is nil.
func exchange(ctx context.Context, socket, method, arg string, files []*os.File, result any) error {
	conn, err := dialSocket(ctx, socket)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var descriptors []int
	for _, file := range files {
		descriptors = append(descriptors, int(file.Fd()))
	}
	var rights []byte
	if len(descriptors) > 0 {
		rights = unix.UnixRights(descriptors...)
	}
	if _, _, err := conn.WriteMsgUnix(fmt.Appendf(nil, `{"method":%q,"arg":%s}`, method, arg), rights, nil); err != nil {
		return err
	}
	reply := struct {
		Success bool
		Err     string
		Result  any
	}{Result: result}
	if err := json.NewDecoder(io.LimitReader(conn, 1<<20)).Decode(&reply); err != nil {
		return err
	}
	if !reply.Success {
		return refusal(state.OneLine(reply.Err))
	}
	return nil
}

// dialSocket goes through a descriptor, since a socket's address holds only 108 bytes.
func dialSocket(ctx context.Context, path string) (*net.UnixConn, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	return new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d", fd)})
}
