package channel_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest/channel"
)

// takeNonce reads a host's hello, which comes in one write.
func takeNonce(guest net.Conn) []byte {
	hello := make([]byte, 128<<10)
	guest.Read(hello)
	return hello[36:52]
}

// FuzzHandshake finds the welcome behind any stale bytes, however the reads cut them.
func FuzzHandshake(f *testing.F) {
	welcome := be.AppendUint64(be.AppendUint32(nil, 1), tag)
	f.Add(uint16(0), []byte{}, welcome, uint8(255))
	f.Add(uint16(32780), mux(data, 0, 1, 4, []byte("past"))[:22], slices.Concat(welcome, mux(update, syn, 2, 0, nil)), uint8(0))
	f.Add(uint16(1), []byte("\xf5pdk"), welcome[:11], uint8(6))
	f.Add(uint16(1), []byte{}, make([]byte, 12), uint8(6))
	f.Fuzz(func(t *testing.T, padding uint16, stale, rest []byte, piece uint8) {
		host, guest := net.Pipe()
		var speaker sync.WaitGroup
		defer speaker.Wait()
		speaker.Go(func() {
			defer guest.Close()
			nonce := takeNonce(guest)
			guest.Write(make([]byte, 4*int(padding)))
			for part := range slices.Chunk(slices.Concat(stale, nonce, rest), 1+int(piece)) {
				guest.Write(part)
			}
		})
		s, err := channel.Connect(t.Context(), host, channel.Config{Version: 1})
		switch {
		case len(rest) < len(welcome):
			require.ErrorIs(t, err, channel.ErrBroken)
		case be.Uint32(rest) != 1:
			require.ErrorContains(t, err, "protocol version")
		default:
			require.NoError(t, err)
			defer s.Close()
			<-s.Done()
			require.True(t, isAny(s.Err(), channel.ErrProtocol, channel.ErrBroken), s.Err())
		}
	})
}

// The moves of FuzzSession, after data and update.
const (
	anyPayload = 2 + iota
	noFrame
	hostEnds
	hostCloses
	moveKinds
)

// move spells one move: its kind, a frame's flags and stream, and a body after its length.
func move(kind, flags, stream byte, body string) []byte {
	return append([]byte{kind, flags, stream, byte(len(body))}, body...)
}

// FuzzSession sends frames with good checksums. The host reads only what was sent on its stream, sees an end
// only if there was one, holds no more streams than it allows, and has nothing left waiting once the line is cut.
func FuzzSession(f *testing.F) {
	f.Add(slices.Concat(move(update, 2, 1, "w"), move(data, 0, 1, "hello"), move(hostEnds, 0, 0, ""), move(update, fin, 1, "")))
	f.Add(slices.Concat(move(update, syn, 2, ""), move(data, syn, 4, "a"), move(data, syn|fin, 6, "b"), move(update, rst, 2, ""), move(update, syn, 2, "")))
	f.Add(slices.Concat(move(hostCloses, 0, 0, ""), move(data, fin|rst, 1, "late"), move(noFrame, 0, 0, "\xf5pdk")))
	f.Add(move(anyPayload, 0, 0, "\x00\x02\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, moves []byte) {
		const maxAccepted = 2
		host, guest := net.Pipe()
		var running sync.WaitGroup
		running.Go(func() {
			guest.Write(be.AppendUint64(be.AppendUint32(takeNonce(guest), 1), tag))
			io.Copy(io.Discard, guest)
		})
		s, err := channel.Connect(t.Context(), host, channel.Config{Version: 1, MaxAccepted: maxAccepted})
		require.NoError(t, err)
		defer s.Close()
		own, err := s.Open(t.Context())
		require.NoError(t, err)
		defer own.Close()

		var got []byte
		var readErr error
		var accepted atomic.Int32
		running.Go(func() { got, readErr = io.ReadAll(own) })
		running.Go(func() {
			for stream, err := s.Accept(); err == nil; stream, err = s.Accept() {
				assert.LessOrEqual(t, int(accepted.Add(1)), maxAccepted)
				running.Go(func() {
					echo(s, stream)
					accepted.Add(-1)
					stream.Close()
				})
			}
		})
		sent, ended := playMoves(moves, guest, own)
		guest.Close()
		running.Wait()

		require.True(t, isAny(s.Err(), channel.ErrProtocol, channel.ErrBroken), s.Err())
		require.True(t, bytes.HasPrefix(sent, got), "sent %q, got %q", sent, got)
		require.True(t, readErr == nil && ended || isAny(readErr, channel.ErrReset, s.Err()), readErr)
	})
}

// playMoves returns what the guest sent on the host's own stream, and whether it ended that.
func playMoves(moves []byte, guest net.Conn, own *channel.Stream) (sent []byte, ended bool) {
	for len(moves) >= 4 {
		kind, flags, stream := moves[0]%moveKinds, moves[1], uint32(moves[2]%8)
		body := moves[4:min(4+int(moves[3]), len(moves))]
		moves = moves[4+len(body):]
		payload, head := body, be.AppendUint32([]byte{0, kind, 0, flags}, stream)
		switch kind {
		case data:
			payload = append(be.AppendUint32(head, uint32(len(body))), body...)
		case update:
			payload = slices.Concat(head, body, make([]byte, 4))[:12]
		case noFrame:
			guest.Write(body)
			continue
		case hostEnds:
			own.CloseWrite()
			continue
		case hostCloses:
			own.Close()
			continue
		}
		if len(payload) >= 12 && be.Uint32(payload[4:]) == 1 {
			sent, ended = append(sent, payload[12:]...), ended || payload[3]&fin != 0
		}
		guest.Write(frame(tag, payload))
	}
	return sent, ended
}

func isAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}
