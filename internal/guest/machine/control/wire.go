package control

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
)

// ErrProtocol means that the guest sent something malformed or past a bound.
var ErrProtocol = errors.New("the guest broke the control protocol")

// ErrBroken means that the control port failed or was closed, as it is when the machine has stopped.
var ErrBroken = errors.New("the control port is closed")

// Refusal is init's answer to a call that it could not carry out. Its text is the guest's, made printable.
type Refusal struct{ Message string }

func (r *Refusal) Error() string { return r.Message }

// op names a call. A sandbox outlives the driver that made it, so an op never changes its meaning:
// add another, and expect a refusal from an older init.
type op byte

const (
	opPing     op = 1
	opStart    op = 2 // Config as JSON
	opFreeze   op = 3
	opRefresh  op = 4 // the time in Unix nanoseconds, and a seed
	opUnfreeze op = 5
	opDiff     op = 6 // begins a diff, and gives up any before it
	opRead     op = 7 // returns more of the diff, and nothing at its end
)

// A request is a newline, then in hex a nonce, an op, a payload and a checksum, then a newline.
// A reply is the nonce, a status, the payload's length and the payload.
const (
	nonceSize = 16
	seedSize  = 32

	statusDone    = 0
	statusRefused = 1

	maxRequest = 32 << 10
	maxLine    = 2*(nonceSize+1+maxRequest+crc32.Size) + 1
	maxReply   = 256 << 10
	// maxStale is well above what abandoned calls can leave in the stream.
	maxStale = 8 << 20
)

type request struct {
	nonce   []byte
	op      op
	payload []byte
}

func (r request) encode() []byte {
	body := append(append(bytes.Clone(r.nonce), byte(r.op)), r.payload...)
	body = binary.BigEndian.AppendUint32(body, crc32.ChecksumIEEE(body))
	return append(hex.AppendEncode([]byte{'\n'}, body), '\n')
}

// readRequest passes over all that is not a whole request. in must be able to hold maxLine.
func readRequest(in *bufio.Reader) (request, error) {
	for {
		line, err := in.ReadSlice('\n')
		if errors.Is(err, bufio.ErrBufferFull) {
			continue
		} else if err != nil {
			return request{}, err
		}
		body, err := hex.AppendDecode(nil, line[:len(line)-1])
		end := len(body) - crc32.Size
		if err == nil && end > nonceSize && crc32.ChecksumIEEE(body[:end]) == binary.BigEndian.Uint32(body[end:]) {
			return request{nonce: body[:nonceSize], op: op(body[nonceSize]), payload: body[nonceSize+1 : end]}, nil
		}
	}
}

func encodeReply(nonce []byte, status byte, payload []byte) []byte {
	reply := append(bytes.Clone(nonce), status)
	return append(binary.BigEndian.AppendUint32(reply, uint32(len(payload))), payload...)
}

// readReply passes over all that comes before the nonce.
func readReply(in *bufio.Reader, nonce []byte) ([]byte, error) {
	for skipped := 0; ; {
		if _, err := in.Peek(nonceSize); err != nil {
			return nil, err
		}
		seen, _ := in.Peek(in.Buffered())
		if at := bytes.Index(seen, nonce); at >= 0 {
			_, _ = in.Discard(at + nonceSize)
			break
		}
		n, _ := in.Discard(len(seen) - nonceSize + 1)
		skipped += n
		if skipped > maxStale {
			return nil, fmt.Errorf("%w: no reply within %d bytes", ErrProtocol, maxStale)
		}
	}
	var header [5]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return nil, err
	}
	status, size := header[0], binary.BigEndian.Uint32(header[1:])
	if status > statusRefused || size > maxReply {
		return nil, fmt.Errorf("%w: a reply of %d bytes with status %d", ErrProtocol, size, status)
	}
	payload := make([]byte, size)
	if _, err := io.ReadFull(in, payload); err != nil {
		return nil, err
	}
	if status == statusRefused {
		return nil, &Refusal{Message: printable(payload)}
	}
	return payload, nil
}
