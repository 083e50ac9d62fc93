package envd

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// The media types of Connect's JSON codec, which is the one that the SDKs use.
const (
	unaryType  = "application/json"
	streamType = "application/connect+json"
)

// rpc is one request in the Connect protocol, and its reply.
//
// E2B's SDKs depend on replies that the protocol does not allow: a 502 with a numeric code for a sandbox
// that is gone, even in place of a stream; a 507 for a full disk; and a timeout that limits the process
// and not the call. connectrpc.com/connect gives those only if its own replies are intercepted, and it
// refuses a large message with resource_exhausted, which the SDKs take for a rate limit to wait out.
type rpc struct {
	w http.ResponseWriter
	r *http.Request
	// message is the request, or the first message of a client's stream.
	message []byte
	// committed is set once the request cannot be tried again.
	committed bool
	// stream is the reply of a streaming RPC.
	stream *stream
}

// method says how one RPC is framed and served.
type method struct {
	mediaType string
	// moreInput says that messages follow the first.
	moreInput bool
	serve     func(context.Context, *rpc) error
}

func isRPC(path string) bool {
	return strings.HasPrefix(path, "/process.Process/") || strings.HasPrefix(path, "/filesystem.Filesystem/")
}

func mediaType(r *http.Request) string {
	name, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	return name
}

func isStream(r *http.Request) bool { return mediaType(r) == streamType }

// empty is a message with no fields.
type empty struct{}

// object is a message that is only ever sent.
type object = map[string]any

func unary[Request, Reply any](serve func(context.Context, Request) (Reply, error)) method {
	return method{mediaType: unaryType, serve: func(ctx context.Context, c *rpc) error {
		var request Request
		if err := decode(c.message, &request); err != nil {
			return err
		}
		reply, err := serve(ctx, request)
		if err == nil {
			httpio.Reply(c.w, http.StatusOK, reply)
		}
		return err
	}}
}

// clientStreaming is streaming for an RPC that goes on to read more messages itself.
func clientStreaming[First any](serve func(context.Context, First) error) method {
	m := streaming(serve)
	m.moreInput = true
	return m
}

func streaming[Request any](serve func(context.Context, Request) error) method {
	return method{mediaType: streamType, serve: func(ctx context.Context, c *rpc) error {
		var request Request
		if err := decode(c.message, &request); err != nil {
			return err
		}
		return serve(ctx, request)
	}}
}

// decode ignores unknown fields, as newer SDKs add them.
func decode(message []byte, into any) error {
	if err := json.Unmarshal(message, into); err != nil {
		return failf(invalidArgument, "the request's message is malformed: %.200v", err)
	}
	return nil
}

func (c *rpc) serve(n native, methods map[string]method) {
	m, err := c.readRequest(methods)
	if err != nil {
		Fail(c.w, c.r, err)
		return
	}
	serve := func(ctx context.Context) error { return m.serve(ctx, c) }
	if m.mediaType == unaryType {
		if err := n.try(c.r.Context(), &c.committed, serve); err != nil {
			Fail(c.w, c.r, err)
		}
		return
	}
	c.stream = &stream{w: c.w}
	defer c.stream.stopKeepalive()
	switch err := n.try(c.r.Context(), &c.committed, serve); {
	case !is(err, gone):
		c.stream.end(err)
	case !c.stream.stopKeepalive():
		Fail(c.w, c.r, err)
	case strings.HasSuffix(err.Error(), platformFault): // a broken stream would not say so
		c.stream.end(err)
	default:
		// On a broken stream the SDKs ask /health, and then report that the sandbox was killed.
		panic(http.ErrAbortHandler)
	}
}

// readRequest checks an RPC's envelope, and sets c.message.
func (c *rpc) readRequest(methods map[string]method) (m method, err error) {
	m, known := methods[c.r.URL.Path]
	if !known || c.r.Method != http.MethodPost {
		return m, failf(unimplemented, "Paddock does not support %.20s %.100q", c.r.Method, c.r.URL.Path)
	}
	if got := mediaType(c.r); got != m.mediaType {
		return m, failf(unimplemented, "Paddock takes this call as %s, not as %.60q", m.mediaType, got)
	}
	if m.mediaType == streamType {
		if c.message, err = c.readMessage(); errors.Is(err, io.EOF) {
			return m, failf(invalidArgument, "the request has no message")
		} else if err != nil || m.moreInput {
			return m, err
		}
		// Only at the body's end does net/http begin to notice a caller that hangs up.
		if _, err := c.readMessage(); !errors.Is(err, io.EOF) {
			return m, failf(invalidArgument, "the request goes on after its message")
		}
		return m, nil
	}
	body, err := decompress(c.r.Body, c.r.Header.Get("Content-Encoding"))
	if err == nil {
		c.message, err = readBounded(body)
	}
	return m, err
}

var errTooLarge = failf(invalidArgument, "the request's message is over the limit of %d bytes", api.MaxRequestBytes)

func readBounded(r io.Reader) ([]byte, error) {
	message, err := io.ReadAll(io.LimitReader(r, api.MaxRequestBytes+1))
	if err != nil {
		return nil, failf(invalidArgument, "the request's body cannot be read: %v", err)
	} else if len(message) > api.MaxRequestBytes {
		return nil, errTooLarge
	}
	return message, nil
}

// timeout reads Connect-Timeout-Ms. It is zero if there is none, or one longer than a lease can be renewed for.
func (c *rpc) timeout() (time.Duration, error) {
	text := c.r.Header.Get("Connect-Timeout-Ms")
	if text == "" {
		return 0, nil
	}
	ms, err := strconv.ParseInt(text, 10, 64)
	if err != nil || ms < 0 {
		return 0, failf(invalidArgument, "Connect-Timeout-Ms must be a whole number of milliseconds, not %.40q", text)
	} else if ms > api.MaxTTL.Milliseconds() {
		return 0, nil
	}
	return time.Duration(ms) * time.Millisecond, nil
}

// within runs follow under the request's timeout.
func (c *rpc) within(ctx context.Context, follow func(context.Context) error) error {
	timeout, err := c.timeout()
	if err != nil {
		return err
	}
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	return follow(ctx)
}

// A frame of a stream is a byte of flags, a length in four bytes, and a message.
const (
	frameHeader    = 5
	flagCompressed = 1
	flagEnd        = 2
)

// readMessage returns the next message of the request's stream, or io.EOF after the last.
func (c *rpc) readMessage() ([]byte, error) {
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
func (c *rpc) begin(first, keepalive any) error {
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
	_ = s.write(flagEnd, outcome) // If this fails, the caller has gone.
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
