package channel

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"time"
)

// The host sends a hello: a frame with tag 0 that holds a nonce and a version. The guest answers
// with a welcome: the nonce, its own version and the new session's tag. Since the guest picks the
// tag, a recorded conversation that turns up inside a cut frame cannot be replayed.
// These two layouts must stay the same in every version.
const (
	helloTag    = 0
	nonceSize   = 16
	helloSize   = nonceSize + 4
	welcomeSize = helloSize + 8

	// maxStale is well above what the byte stream and one write of an old session can hold.
	maxStale = 8 << 20

	wakeEvery = 250 * time.Millisecond
)

// Config is one side's settings.
type Config struct {
	// Version must be the same on both sides.
	Version uint32
	// MaxAccepted is how many streams opened by the peer may be open at once. More are reset.
	MaxAccepted int
}

// Connect starts a session as the host, whatever state an earlier host left rw in. It owns rw, whose
// Close must unblock its reads and writes.
func Connect(ctx context.Context, rw io.ReadWriteCloser, config Config) (*Session, error) {
	hangUp := sync.OnceFunc(func() { _ = rw.Close() })
	stop := context.AfterFunc(ctx, hangUp)
	in := newScanner(rw)
	tag, err := greet(rw, in, config.Version, hangUp)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		hangUp()
		return nil, err
	}
	s := newSession(rw, tag, config, true)
	s.workers.Go(func() {
		<-s.Done()
		hangUp()
	})
	s.workers.Go(func() {
		for s.Err() == nil {
			frameTag, payload, err := in.next()
			switch {
			case err != nil:
				s.Fail(err)
			case frameTag != tag:
				s.Fail(fmt.Errorf("%w: a frame of another session", ErrProtocol))
			default:
				s.receive(payload)
			}
		}
	})
	return s, nil
}

// greet does the host's half of the handshake, and returns the session's tag.
func greet(w io.Writer, in *scanner, version uint32, hangUp func()) (tag uint64, err error) {
	nonce := random(nonceSize)
	// The guest may be waiting for the rest of a cut frame. The random bytes keep the hello from
	// being that rest by chance. The padding ends the wait: the checksum then fails, and the guest
	// looks through the same bytes again.
	hello := appendFrame(random(nonceSize), helloTag, nonce, binary.BigEndian.AppendUint32(nil, version))
	hello = append(hello, make([]byte, maxFrame)...)

	// The guest may not read until its own stale output has been taken, so write and read at once.
	var writer sync.WaitGroup
	answered := make(chan struct{})
	defer func() {
		if err != nil {
			hangUp()
		}
		close(answered)
		writer.Wait()
	}()
	writer.Go(func() {
		if err := writeUntilAnswered(w, hello, answered); err != nil {
			hangUp()
		}
	})
	if err := in.skipTo(nonce, maxStale); err != nil {
		return 0, err
	}
	if err := in.need(welcomeSize); err != nil {
		return 0, err
	}
	welcome := in.unread[:welcomeSize]
	in.unread = in.unread[welcomeSize:]
	if theirs := binary.BigEndian.Uint32(welcome[nonceSize:]); theirs != version {
		return 0, fmt.Errorf("the guest agent speaks protocol version %d, not %d: start a new sandbox", theirs, version)
	}
	return binary.BigEndian.Uint64(welcome[helloSize:]), nil
}

// writeUntilAnswered writes the hello, and then a byte of padding now and then. A snapshot that an earlier
// host began may still be running, and gVisor does not wake a guest for bytes that arrive during one.
func writeUntilAnswered(w io.Writer, hello []byte, answered <-chan struct{}) error {
	for next := hello; ; next = []byte{0} {
		if _, err := w.Write(next); err != nil {
			return err
		}
		select {
		case <-answered:
			return nil
		case <-time.After(wakeEvery):
		}
	}
}

// Serve answers one host after another as the guest, until reading from rw fails. For each it ends the session
// before, calls begin, and only then lets the host's Connect return. begin must not block.
func Serve(rw io.ReadWriter, config Config, begin func(*Session)) error {
	in := newScanner(rw)
	var current *Session
	end := func() {
		if current != nil {
			_ = current.Close()
			current = nil
		}
	}
	defer end()
	for {
		tag, payload, err := in.next()
		switch {
		case errors.Is(err, errNotFrame):
			if err := in.skipTo([]byte(magic[:1]), math.MaxInt); err != nil {
				return err
			}
		case err != nil:
			return err
		case tag == helloTag && len(payload) == helloSize:
			end()
			// The nonce tells apart copies of a snapshot whose generators are in the same state.
			tag = binary.BigEndian.Uint64(random(8)) ^ binary.BigEndian.Uint64(payload) | 1
			welcome := binary.BigEndian.AppendUint32(payload[:nonceSize:nonceSize], config.Version)
			welcome = binary.BigEndian.AppendUint64(welcome, tag)
			current = newSession(rw, tag, config, false)
			begin(current)
			if _, err := rw.Write(welcome); err != nil {
				end() // This host has gone already, and another may come.
				continue
			}
			current.out.open()
		case current != nil && tag == current.out.tag:
			current.receive(payload)
		}
	}
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // never fails
	return b
}
