// Package channel carries many streams between a host and a guest over one bare byte stream.
//
// The byte stream has no end and no reset, and a host may leave it at any byte. So each host begins
// with a handshake that finds the start of a frame again, and every frame is checksummed and tagged
// with its session. Inside the frames, yamux multiplexes the streams. The guest skips any byte
// between frames, so a host may send one to wake it.
package channel

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
)

var (
	// ErrProtocol means that the peer sent something malformed or past a bound.
	ErrProtocol = errors.New("the guest broke the channel's protocol")
	// ErrBroken means that the byte stream failed or was closed.
	ErrBroken = errors.New("the channel to the guest is closed")
	// ErrReset means that one side closed a stream before both had finished with it.
	ErrReset = errors.New("the stream was reset")
)

// A frame is magic, a checksum of all that follows it, the session's tag, a length and the payload.
const (
	magic = "\xf5pdk"

	sumAt      = len(magic)
	tagAt      = sumAt + 4
	lengthAt   = tagAt + 8
	headerSize = lengthAt + 4

	maxData    = 64 << 10
	maxPayload = muxHeaderSize + maxData
	maxFrame   = headerSize + maxPayload
)

var (
	castagnoli  = crc32.MakeTable(crc32.Castagnoli)
	errNotFrame = fmt.Errorf("%w: bytes that are not a frame", ErrProtocol)
)

// appendFrame appends a frame whose payload is head followed by body.
func appendFrame(dst []byte, tag uint64, head, body []byte) []byte {
	start := len(dst)
	dst = append(dst, magic+"\x00\x00\x00\x00"...)
	dst = binary.BigEndian.AppendUint64(dst, tag)
	dst = binary.BigEndian.AppendUint32(dst, uint32(len(head)+len(body)))
	dst = append(append(dst, head...), body...)
	binary.BigEndian.PutUint32(dst[start+sumAt:], crc32.Checksum(dst[start+tagAt:], castagnoli))
	return dst
}

// scanner reads frames through a buffer of fixed size.
type scanner struct {
	r      io.Reader
	buf    []byte
	unread []byte // a slice of buf
}

func newScanner(r io.Reader) *scanner {
	buf := make([]byte, 2*maxFrame)
	return &scanner{r: r, buf: buf, unread: buf[:0]}
}

// need reads until n bytes are unread. n is at most maxFrame.
func (s *scanner) need(n int) error {
	have := len(s.unread)
	if have >= n {
		return nil
	}
	if have == 0 || cap(s.unread) < n {
		s.unread = s.buf[:copy(s.buf, s.unread)]
	}
	got, err := io.ReadAtLeast(s.r, s.unread[have:cap(s.unread)], n-have)
	s.unread = s.unread[:have+got]
	if err != nil {
		return fmt.Errorf("%w: %v", ErrBroken, err) //nolint:errorlint // must never match io.EOF
	}
	return nil
}

// next returns the next frame, whose payload is valid until the next call. After errNotFrame it has
// consumed one byte only, since a frame may start within what looked like another.
func (s *scanner) next() (tag uint64, payload []byte, err error) {
	if err := s.need(1); err != nil {
		return 0, nil, err
	}
	if s.unread[0] != magic[0] {
		return s.reject()
	}
	if err := s.need(headerSize); err != nil {
		return 0, nil, err
	}
	length := binary.BigEndian.Uint32(s.unread[lengthAt:])
	if string(s.unread[:sumAt]) != magic || length > maxPayload {
		return s.reject()
	}
	size := headerSize + int(length)
	if err := s.need(size); err != nil {
		return 0, nil, err
	}
	frame := s.unread[:size]
	if crc32.Checksum(frame[tagAt:], castagnoli) != binary.BigEndian.Uint32(frame[sumAt:]) {
		return s.reject()
	}
	s.unread = s.unread[size:]
	return binary.BigEndian.Uint64(frame[tagAt:]), frame[headerSize:], nil
}

func (s *scanner) reject() (uint64, []byte, error) {
	s.unread = s.unread[1:]
	return 0, nil, errNotFrame
}

// skipTo discards bytes until mark is the next to be read, but gives up after about limit of them.
func (s *scanner) skipTo(mark []byte, limit int) error {
	for skipped := 0; skipped <= limit; {
		if err := s.need(len(mark)); err != nil {
			return err
		}
		if at := bytes.Index(s.unread, mark); at >= 0 {
			s.unread = s.unread[at:]
			return nil
		}
		n := len(s.unread) - len(mark) + 1
		s.unread = s.unread[n:]
		skipped += n
	}
	return fmt.Errorf("%w: no handshake within %d bytes", ErrProtocol, limit)
}
