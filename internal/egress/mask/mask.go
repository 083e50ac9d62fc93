// Package mask hides secrets in what an upstream sends back.
//
// Each byte of a match becomes an asterisk, so lengths and offsets stay true.
package mask

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// minEncoded is the shortest encoded form that is masked. Shorter ones would match by chance.
const minEncoded = 8

// Set is a set of strings to hide. The zero Set hides nothing.
type Set struct{ patterns [][]byte }

// New returns a Set of the secrets, as they are and as JSON, Go, URLs and base64 spell them.
func New(secrets ...string) Set {
	var forms []string
	for _, secret := range secrets {
		if secret != "" {
			forms = append(forms, secret)
		}
		forms = append(forms, slices.DeleteFunc(encodings(secret), func(form string) bool { return len(form) < minEncoded })...)
	}
	slices.Sort(forms)
	var s Set
	for _, form := range slices.Compact(forms) {
		s.patterns = append(s.patterns, []byte(form))
	}
	return s
}

func encodings(secret string) []string {
	unquote := func(quoted string) string { return quoted[1 : len(quoted)-1] }
	asJSON, _ := json.Marshal(secret) // a string always marshals
	quoted := unquote(strconv.Quote(secret))
	forms := []string{
		unquote(string(asJSON)), quoted, strings.ReplaceAll(quoted, "/", `\/`),
		url.QueryEscape(secret), url.PathEscape(secret),
	}
	// Inside longer base64 the secret can start at three offsets. Take the characters that
	// depend on it alone.
	for offset := range 3 {
		padded := append(make([]byte, offset), secret...)
		from, to := (offset*8+5)/6, len(padded)*8/6
		for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
			forms = append(forms, encoding.EncodeToString(padded)[min(from, to):to])
		}
	}
	return forms
}

// With returns a Set that also hides these exact strings.
func (s Set) With(exact ...string) Set {
	patterns := slices.Clone(s.patterns)
	for _, text := range exact {
		if text != "" {
			patterns = append(patterns, []byte(text))
		}
	}
	return Set{patterns}
}

// String masks a whole text.
func (s Set) String(text string) string {
	stream := stream{set: s}
	return string(stream.next([]byte(text), true))
}

// Header masks h's values, and drops fields whose names hold a secret in any case.
func (s Set) Header(h http.Header) {
	for name, values := range h {
		for i, value := range values {
			values[i] = s.String(value)
		}
		lower := bytes.ToLower([]byte(name))
		if slices.ContainsFunc(s.patterns, func(p []byte) bool { return len(p) >= minEncoded && bytes.Contains(lower, bytes.ToLower(p)) }) {
			delete(h, name)
		}
	}
}

// stream masks a text that comes in pieces. It holds back only an end that could begin a match.
type stream struct {
	set Set
	// held is not yet given out, and raw is the same bytes before masking: matches may overlap.
	held, raw []byte
	given     int // how much of held and raw the last call gave out
}

// next takes a piece and returns what is now safe to pass on, valid until the next call.
func (s *stream) next(piece []byte, last bool) []byte {
	s.held = append(s.held[:copy(s.held, s.held[s.given:])], piece...)
	s.raw = append(s.raw[:copy(s.raw, s.raw[s.given:])], piece...)
	s.given = len(s.raw)
	for _, pattern := range s.set.patterns {
		for at := 0; ; at++ {
			found := bytes.Index(s.raw[at:], pattern)
			if found < 0 {
				break
			}
			at += found
			for i := range pattern {
				s.held[at+i] = '*'
			}
		}
		for at := max(0, len(s.raw)-len(pattern)+1); !last && at < s.given; at++ {
			if bytes.HasPrefix(pattern, s.raw[at:]) {
				s.given = at
			}
		}
	}
	return s.held[:s.given]
}

// pending is the number of bytes held back.
func (s *stream) pending() int { return len(s.held) - s.given }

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
