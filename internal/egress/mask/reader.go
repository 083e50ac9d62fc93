package mask

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
)

const pieceBytes = 32 << 10

// pull is a reader of the pieces that a function yields.
type pull struct {
	next  func() ([]byte, error)
	ready []byte
	err   error
}

func (p *pull) Read(into []byte) (int, error) {
	for len(p.ready) == 0 {
		if p.err != nil {
			return 0, p.err
		}
		p.ready, p.err = p.next()
	}
	n := copy(into, p.ready)
	p.ready = p.ready[n:]
	return n, nil
}

// Reader masks r, whatever the sizes of its reads. If r fails, what was held back is dropped.
func (s Set) Reader(r io.Reader) io.Reader {
	if len(s.patterns) == 0 {
		return r
	}
	stream, buffer := stream{set: s}, make([]byte, pieceBytes)
	return &pull{next: func() ([]byte, error) {
		n, err := r.Read(buffer)
		return stream.next(buffer[:n], errors.Is(err, io.EOF)), err
	}}
}

// The bits of a WebSocket frame's first two bytes (RFC 6455, section 5.2).
const (
	finalBit     = 0x80
	reservedBits = 0x70
	controlBit   = 0x08
	maskedBit    = 0x80
	maxShort     = 125
)

var errFrame = errors.New("the upstream sent a WebSocket frame that is malformed or uses an extension")

// WebSocket masks the frames that a server sends, also across the fragments of a message.
// Nothing is held back past the end of a message.
func (s Set) WebSocket(r io.Reader) io.Reader {
	f := &frames{from: bufio.NewReader(r), stream: stream{set: s}, buffer: make([]byte, pieceBytes)}
	return &pull{next: f.next}
}

type frames struct {
	from        *bufio.Reader
	stream      stream
	buffer, out []byte
	first       byte   // of the data frame being read; loses its opcode once that is passed on
	left        uint64 // of its payload
}

func (f *frames) next() ([]byte, error) {
	f.out = f.out[:0]
	if f.left == 0 {
		first, size, err := f.readHeader()
		if err != nil {
			return nil, err
		}
		if first&controlBit != 0 {
			if _, err := io.ReadFull(f.from, f.buffer[:size]); err != nil {
				return nil, err
			}
			return append(appendHeader(f.out, first, size), f.stream.set.String(string(f.buffer[:size]))...), nil
		}
		f.first, f.left = first, size
		if first&finalBit != 0 {
			f.out = appendHeader(f.out, first, size+uint64(f.stream.pending()))
		}
	}
	var n int
	if f.left > 0 {
		var err error
		if n, err = io.ReadAtLeast(f.from, f.buffer[:min(f.left, pieceBytes)], 1); err != nil {
			return nil, err
		}
		f.left -= uint64(n)
	}
	final := f.first&finalBit != 0
	safe := f.stream.next(f.buffer[:n], final && f.left == 0)
	if !final {
		// How much of this fragment can go is not known in advance, so each piece is a fragment.
		f.out = appendHeader(f.out, f.first, uint64(len(safe)))
		f.first = 0
	}
	f.out = append(f.out, safe...)
	return f.out, nil
}

func (f *frames) readHeader() (first byte, size uint64, err error) {
	var head [2]byte
	if _, err := io.ReadFull(f.from, head[:]); err != nil {
		return 0, 0, err
	}
	first, size = head[0], uint64(head[1])
	if first&reservedBits != 0 || head[1]&maskedBit != 0 || first&controlBit != 0 && size > maxShort {
		return 0, 0, errFrame
	}
	var long [8]byte
	switch size {
	case maxShort + 1:
		_, err = io.ReadFull(f.from, long[6:])
	case maxShort + 2:
		_, err = io.ReadFull(f.from, long[:])
	default:
		return first, size, nil
	}
	size = binary.BigEndian.Uint64(long[:])
	if size >= 1<<62 {
		return 0, 0, errFrame
	}
	return first, size, err
}

func appendHeader(out []byte, first byte, size uint64) []byte {
	switch {
	case size <= maxShort:
		return append(out, first, byte(size))
	case size < 1<<16:
		return binary.BigEndian.AppendUint16(append(out, first, maxShort+1), uint16(size))
	default:
		return binary.BigEndian.AppendUint64(append(out, first, maxShort+2), size)
	}
}
