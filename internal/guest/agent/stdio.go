package agent

import (
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

// stdio is the agent's ends of a command's streams. Any may be nil.
type stdio struct {
	input    *os.File
	outputs  [2]*os.File
	terminal bool // input and outputs[0] are then the same terminal
}

// endInput stops any write to stdin, now or later.
func (s *stdio) endInput() {
	if s.input != nil {
		_ = s.input.Close()
	}
}

func (s *stdio) close() {
	s.endInput()
	for _, f := range s.outputs {
		if f != nil {
			_ = f.Close()
		}
	}
}

// held reports whether any process can still write to the pipes of stdout or stderr.
func (s *stdio) held() (held bool) {
	for _, f := range s.outputs {
		if f == nil || s.terminal {
			continue
		}
		if raw, err := f.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { // fails if the pipe was read to its end
				fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
				_, _ = unix.Poll(fds, 0)
				held = held || fds[0].Revents&unix.POLLHUP == 0
			})
		}
	}
	return held
}

// childEnds is descriptors that the agent holds only until a child has its copies.
type childEnds []int

func (e *childEnds) close() {
	for _, fd := range *e {
		_ = unix.Close(fd)
	}
}

// pipe returns the agent's end of a new pipe, and the child's. A child that is not root must own
// its end to open it again as /dev/stdout.
func (e *childEnds) pipe(toChild bool, who account) (*os.File, uintptr, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, 0, fmt.Errorf("making a pipe: %w", err)
	}
	agentEnd, childEnd := fds[0], fds[1]
	if toChild {
		agentEnd, childEnd = childEnd, agentEnd
	}
	*e = append(*e, childEnd)
	if who.uid != 0 {
		_ = unix.Fchown(childEnd, who.uid, who.gid) // the pipe itself works without
	}
	if _, err := unix.FcntlInt(uintptr(agentEnd), unix.F_SETFL, unix.O_NONBLOCK); err != nil {
		_ = unix.Close(agentEnd)
		return nil, 0, err
	}
	return os.NewFile(uintptr(agentEnd), "pipe"), uintptr(childEnd), nil
}

// openPipes fills s, and returns the child's first three descriptors.
func (s *stdio) openPipes(spec guest.Command, who account, null int, ends *childEnds) (_ []uintptr, err error) {
	files := []uintptr{uintptr(null), 0, 0}
	if len(spec.Stdin) > 0 || spec.OpenStdin {
		if s.input, files[0], err = ends.pipe(true, who); err != nil {
			return nil, err
		}
	}
	if s.outputs[0], files[1], err = ends.pipe(false, who); err != nil {
		return nil, err
	}
	files[2] = files[1]
	if !spec.MergeStderr {
		s.outputs[1], files[2], err = ends.pipe(false, who)
	}
	return files, err
}

// openTerminal is like openPipes.
func (s *stdio) openTerminal(size guest.Size, who account, ends *childEnds) ([]uintptr, error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/pts/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		master, err = unix.Open("/dev/ptmx", flags|unix.O_NONBLOCK, 0)
	}
	if err != nil {
		return nil, fmt.Errorf("opening /dev/ptmx: %w", err)
	}
	s.terminal, s.outputs[0] = true, os.NewFile(uintptr(master), "terminal")
	input, err := unix.FcntlInt(uintptr(master), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	s.input = os.NewFile(uintptr(input), "terminal")
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return nil, fmt.Errorf("unlocking the terminal: %w", err)
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	if err != nil {
		return nil, fmt.Errorf("naming the terminal: %w", err)
	}
	slave, err := unix.Open("/dev/pts/"+strconv.Itoa(int(number)), flags, 0)
	if err != nil {
		return nil, fmt.Errorf("opening the terminal: %w", err)
	}
	*ends = append(*ends, slave)
	_ = unix.Fchown(slave, who.uid, -1) // needed only to open it again by name
	return []uintptr{uintptr(slave), uintptr(slave), uintptr(slave)}, s.resize(size)
}

func (s *stdio) resize(size guest.Size) error {
	raw, err := s.input.SyscallConn()
	if err != nil {
		return err
	}
	window := &unix.Winsize{Row: size.Rows, Col: size.Cols}
	if closed := raw.Control(func(fd uintptr) { err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, window) }); closed != nil {
		return os.ErrClosed
	}
	return err
}

// closeInput makes the command read end of input.
func (s *stdio) closeInput() error {
	if !s.terminal {
		return s.input.Close()
	}
	const controlD = 4
	_, err := s.input.Write([]byte{controlD})
	return err
}
