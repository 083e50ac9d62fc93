package control

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"
)

// Machine carries out the host's calls, one at a time. Only Diff and Changes run beside the others.
type Machine interface {
	Start(Config) error
	Freeze() error
	// Refresh sets the clock, and reseeds the kernel's random generator.
	Refresh(now time.Time, seed []byte) error
	Unfreeze() error
	// Diff and Changes must return when a write fails.
	Diff(io.Writer) error
	Changes(io.Writer) error
}

// Serve answers calls as init, until port fails.
func Serve(port io.ReadWriter, machine Machine) error {
	s := &server{machine: machine}
	defer s.endDiff()
	in := bufio.NewReaderSize(port, maxLine)
	for {
		r, err := readRequest(in)
		if err != nil {
			return err
		}
		status := byte(statusDone)
		reply, err := s.answer(r)
		if err != nil {
			text := err.Error()
			status, reply = statusRefused, []byte(text[:min(len(text), maxReply)])
		}
		if _, err := port.Write(encodeReply(r.nonce, status, reply)); err != nil {
			return err
		}
	}
}

type server struct {
	machine Machine
	// diff is nil unless one is under way. Then diffDone is closed once its writer has returned.
	diff     *io.PipeReader
	diffDone chan struct{}
	piece    []byte
}

func (s *server) answer(r request) ([]byte, error) {
	switch r.op {
	case opPing:
		return nil, nil
	case opStart:
		var config Config
		if err := json.Unmarshal(r.payload, &config); err != nil {
			return nil, err
		}
		return nil, s.machine.Start(config)
	case opFreeze:
		return nil, s.machine.Freeze()
	case opRefresh:
		if len(r.payload) != 8+seedSize {
			return nil, errors.New("expected a time and a seed")
		}
		return nil, s.machine.Refresh(time.Unix(0, int64(binary.BigEndian.Uint64(r.payload))), r.payload[8:])
	case opUnfreeze:
		return nil, s.machine.Unfreeze()
	case opDiff:
		s.beginDiff(s.machine.Diff)
		return nil, nil
	case opChanges:
		s.beginDiff(s.machine.Changes)
		return nil, nil
	case opRead:
		return s.readDiff()
	}
	return nil, fmt.Errorf("this sandbox's init has no call %d: start a new sandbox", r.op)
}

func (s *server) beginDiff(write func(io.Writer) error) {
	s.endDiff()
	r, w := io.Pipe()
	done := make(chan struct{})
	s.diff, s.diffDone, s.piece = r, done, make([]byte, maxReply)
	go func() {
		defer close(done)
		_ = w.CloseWithError(write(w))
	}()
}

func (s *server) readDiff() ([]byte, error) {
	if s.diff == nil {
		return nil, errors.New("no diff is under way")
	}
	// io.ReadFull would make a clean end look like a writer that failed with io.ErrUnexpectedEOF.
	piece, n := s.piece, 0
	for n < len(piece) {
		got, err := s.diff.Read(piece[n:])
		n += got
		if errors.Is(err, io.EOF) && n > 0 {
			break
		} else if err != nil {
			s.endDiff()
			if errors.Is(err, io.EOF) {
				err = nil
			}
			return nil, err
		}
	}
	return piece[:n], nil
}

func (s *server) endDiff() {
	if s.diff != nil {
		_ = s.diff.Close()
		<-s.diffDone
		s.diff, s.piece = nil, nil
	}
}
