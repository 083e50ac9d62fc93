package channel_test

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest/channel"
)

const (
	data, update, ping, goAway = 0, 1, 2, 3
	syn, fin, rst              = 1, 4, 8
	tag                        = 7
)

var be = binary.BigEndian

func frame(tag uint64, payload []byte) []byte {
	rest := append(be.AppendUint32(be.AppendUint64(nil, tag), uint32(len(payload))), payload...)
	return append(be.AppendUint32([]byte("\xf5pdk"), crc32.Checksum(rest, crc32.MakeTable(crc32.Castagnoli))), rest...)
}

func mux(kind, flags byte, stream, length uint32, body []byte) []byte {
	return frame(tag, append(be.AppendUint32(be.AppendUint32([]byte{0, kind, 0, flags}, stream), length), body...))
}

// hostile shakes hands as a guest, and from then on reads nothing. The host has opened stream 1.
func hostile(t *testing.T) (*channel.Session, *channel.Stream, net.Conn) {
	host, guest := net.Pipe()
	go func() {
		hello := make([]byte, 1<<20)
		guest.Read(hello)
		guest.Write(be.AppendUint64(hello[36:56], tag))
	}()
	s, err := channel.Connect(t.Context(), host, channel.Config{Version: 1})
	require.NoError(t, err)
	t.Cleanup(func() { s.Close() })
	stream, err := s.Open(t.Context())
	require.NoError(t, err)
	return s, stream, guest
}

func TestMalformedFramesEndTheSession(t *testing.T) {
	flipped := mux(data, 0, 1, 1, []byte("x"))
	flipped[len(flipped)-1]++
	for name, sent := range map[string][]byte{
		"text":                  []byte("h"),
		"a wrong checksum":      flipped,
		"another session":       frame(tag+1, make([]byte, 12)),
		"too long":              frame(tag, make([]byte, 1<<17)),
		"too short":             frame(tag, []byte{0}),
		"half a message":        mux(data, 0, 1, 10, []byte("half")),
		"another version":       frame(tag, []byte{9, update, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0}),
		"a ping":                mux(ping, syn, 0, 0, nil),
		"a farewell":            mux(goAway, 0, 0, 0, nil),
		"the host's stream id":  mux(update, syn, 3, 0, nil),
		"two ends":              slices.Repeat(mux(update, fin, 1, 0, nil), 2),
		"more than the window":  slices.Repeat(mux(data, 0, 1, 1<<16, make([]byte, 1<<16)), 17),
		"streams, never a read": slices.Repeat(mux(update, syn, 2, 0, nil), 80_000),
	} {
		t.Run(name, func(t *testing.T) {
			s, stream, guest := hostile(t)
			guest.Write(sent)
			<-s.Done()
			require.ErrorIs(t, s.Err(), channel.ErrProtocol)
			if _, err := io.ReadAll(stream); name != "two ends" {
				require.ErrorIs(t, err, channel.ErrProtocol)
			}
		})
	}
}

// Whatever frames the guest sends, the host's calls return, it reads no more than was sent, and it blames
// the guest if the session ends.
func TestRandomFramesNeverHangTheHost(t *testing.T) {
	type outcome struct {
		bytes int64
		err   error
	}
	const size = 1 << 20
	random, refused := rand.New(rand.NewPCG(3, 4)), 0
	for range 300 {
		s, stream, guest := hostile(t)
		writes, reads := make(chan outcome, 1), make(chan outcome, 1)
		go func() {
			n, err := stream.Write(make([]byte, size))
			writes <- outcome{int64(n), err}
		}()
		go func() {
			n, err := io.Copy(io.Discard, stream)
			stream.Close()
			reads <- outcome{n, err}
		}()
		var sent int64
		for range 20 {
			kind, id, length := byte(random.IntN(2)), random.Uint32N(3), random.Uint32()
			var body []byte
			if kind == data {
				length %= 100
				body = make([]byte, length)
			}
			if id == 1 {
				sent += int64(len(body))
			}
			guest.Write(mux(kind, []byte{0, 0, 0, 2, syn, fin, rst, fin | rst}[random.IntN(8)], id, length, body))
		}
		stream.Close()
		written, read := <-writes, <-reads
		require.LessOrEqual(t, read.bytes, sent)
		require.True(t, written.err != nil || written.bytes == size, "a write of %d bytes with no error", written.bytes)
		for _, err := range []error{written.err, read.err} {
			require.True(t, err == nil || errors.Is(err, channel.ErrReset) || errors.Is(err, channel.ErrProtocol), err)
		}
		if err := s.Err(); err != nil {
			require.ErrorIs(t, err, channel.ErrProtocol)
			refused++
		}
		require.NoError(t, s.Close())
		_, err := s.Open(t.Context())
		require.Error(t, err)
	}
	require.Positive(t, refused, "no run had a frame that breaks the protocol")
}

func TestSilentGuestBlocksNoCaller(t *testing.T) {
	s, stream, guest := hostile(t)
	guest.Write(mux(update, 2, 1, 1<<31, nil)) // a window far beyond what the host should queue
	guest.Write(mux(data, 0, 1, 10, make([]byte, 10))[:25])
	go stream.Close()
	n, err := stream.Write(make([]byte, 64<<20))
	require.ErrorIs(t, err, channel.ErrReset)
	require.Less(t, n, 2<<20)

	for range 2 * channel.MaxStreams {
		stream, err := s.Open(t.Context())
		require.NoError(t, err)
		stream.Close()
	}
	require.NoError(t, s.Err())
}

func TestHandshakeIsBounded(t *testing.T) {
	host, guest := net.Pipe()
	go io.Copy(guest, rand.NewChaCha8([32]byte{}))
	_, err := channel.Connect(t.Context(), host, channel.Config{})
	require.ErrorIs(t, err, channel.ErrProtocol)

	host, guest = net.Pipe()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		guest.Read(make([]byte, 1))
		cancel()
	}()
	_, err = channel.Connect(ctx, host, channel.Config{})
	require.ErrorIs(t, err, context.Canceled)
}
