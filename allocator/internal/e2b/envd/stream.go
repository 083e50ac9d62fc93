package envd

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// A frame of a stream is a byte of flags, a length in four bytes, and a message.
const (
	frameHeader    = 5
	flagCompressed = 1
	flagEnd        = 2
)

// readMessage returns the next message of the request's stream, or io.EOF after the last.
func (c *call) readMessage() ([]byte, error) {
	var header [frameHeader]byte
	if _, err := io.ReadFull(c.r.Body, header[:]); err == io.EOF {
		return nil, err
	} else if err != nil {
		return nil, failf(invalidArgument, "the request's stream was cut short: %v", err)
	}
	flags, size := header[0], int64(binary.BigEndian.Uint32(header[1:]))
	if flags&^flagCompressed != 0 {
		return nil, failf(invalidArgument, "a frame of the request has the flags %#x", flags)
	} else if size > api.MaxRequestBytes {
		return nil, errTooLarge
	}
	message, err := readBounded(io.LimitReader(c.r.Body, size))
	if err == nil && int64(len(message)) < size {
		return nil, failf(invalidArgument, "the request's stream ends in the middle of a message")
	} else if err != nil || flags == 0 {
		return message, err
	}
	plain, err := decompress(bytes.NewReader(message), c.r.Header.Get("Connect-Content-Encoding"))
	if err != nil {
		return nil, err
	}
	return readBounded(plain)
}

func decompress(r io.Reader, encoding string) (io.Reader, error) {
	switch encoding {
	case "", "identity":
		return r, nil
	case "gzip":
		plain, err := gzip.NewReader(r)
		if err != nil {
			return nil, failf(invalidArgument, "the body is not in gzip: %v", err)
		}
		return plain, nil
	default:
		return nil, failf(unimplemented, "Paddock takes bodies in gzip or plain, not in %.40q", encoding)
	}
}

// stream is a streamed reply. It begins with its first message, so that until then it can still be a 502.
type stream struct {
	w http.ResponseWriter

	mu    sync.Mutex
	begun bool
	// keepalive is nil unless a message is sent after each silence of that long.
	keepalive *time.Timer
	silence   time.Duration
}

// begin sends a stream's first message, and from then on keepalive after each silence.
func (c *call) begin(first, keepalive any) error {
	c.committed = true
	s := c.stream
	s.mu.Lock()
	s.silence = 90 * time.Second
	if seconds, err := strconv.ParseUint(c.r.Header.Get("Keepalive-Ping-Interval"), 10, 16); err == nil && seconds > 0 {
		s.silence = time.Duration(seconds) * time.Second
	}
	s.keepalive = time.AfterFunc(s.silence, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.keepalive != nil {
			_ = s.sendLocked(keepalive) // a caller that has gone ends the request's context
		}
	})
	defer s.mu.Unlock()
	return s.sendLocked(first)
}

// stopKeepalive returns once no more will be sent by the timer, and reports whether the reply has begun.
func (s *stream) stopKeepalive() (begun bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keepalive != nil {
		s.keepalive.Stop()
		s.keepalive = nil
	}
	return s.begun
}

func (s *stream) send(message any) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sendLocked(message)
}

func (s *stream) sendLocked(message any) error {
	if err := s.write(0, message); err != nil {
		return err
	}
	if s.keepalive != nil {
		s.keepalive.Reset(s.silence)
	}
	return http.NewResponseController(s.w).Flush()
}

// sendLast leaves the message to go out with the stream's end, in one write.
func (s *stream) sendLast(message any) error {
	s.stopKeepalive()
	return s.write(0, message)
}

// end writes the frame that says how the call went.
func (s *stream) end(err error) {
	s.stopKeepalive()
	outcome := object{}
	if err != nil {
		f := failureOf(err)
		outcome["error"] = connectError{f.code, f.message}
	}
	_ = s.write(flagEnd, outcome) // nobody is left to tell
}

func (s *stream) write(flags byte, message any) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if !s.begun {
		s.begun = true
		s.w.Header().Set("Content-Type", streamType)
	}
	frame := binary.BigEndian.AppendUint32(append(make([]byte, 0, frameHeader+len(text)), flags), uint32(len(text)))
	_, err = s.w.Write(append(frame, text...))
	return err
}
