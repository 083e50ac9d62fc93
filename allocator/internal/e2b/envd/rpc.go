package envd

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// The media types of Connect's JSON codec, which is the one that the SDKs use.
const (
	unaryType  = "application/json"
	streamType = "application/connect+json"
)

// method is one RPC.
type method struct {
	mediaType string
	// moreInput says that messages follow the first.
	moreInput bool
	serve     func(*call, context.Context) error
}

var methods = map[string]method{
	"/process.Process/Start":       streaming((*call).start),
	"/process.Process/Connect":     streaming((*call).connect),
	"/process.Process/List":        unary((*call).list),
	"/process.Process/SendInput":   unary((*call).sendInput),
	"/process.Process/StreamInput": {mediaType: streamType, moreInput: true, serve: (*call).streamInput},
	"/process.Process/CloseStdin":  unary((*call).closeStdin),
	"/process.Process/SendSignal":  unary((*call).sendSignal),
	"/process.Process/Update":      unary((*call).update),

	"/filesystem.Filesystem/Stat":             unary((*call).stat),
	"/filesystem.Filesystem/MakeDir":          unary((*call).makeDir),
	"/filesystem.Filesystem/Move":             unary((*call).move),
	"/filesystem.Filesystem/Remove":           unary((*call).remove),
	"/filesystem.Filesystem/ListDir":          unary((*call).listDir),
	"/filesystem.Filesystem/WatchDir":         streaming((*call).watchDir),
	"/filesystem.Filesystem/CreateWatcher":    unary((*call).createWatcher),
	"/filesystem.Filesystem/GetWatcherEvents": unary((*call).getWatcherEvents),
	"/filesystem.Filesystem/RemoveWatcher":    unary((*call).removeWatcher),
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

func unary[Request, Reply any](serve func(*call, context.Context, Request) (Reply, error)) method {
	return method{mediaType: unaryType, serve: func(c *call, ctx context.Context) error {
		var request Request
		if err := decode(c.message, &request); err != nil {
			return err
		}
		reply, err := serve(c, ctx, request)
		if err == nil {
			httpio.Reply(c.w, http.StatusOK, reply)
		}
		return err
	}}
}

func streaming[Request any](serve func(*call, context.Context, Request) error) method {
	return method{mediaType: streamType, serve: func(c *call, ctx context.Context) error {
		var request Request
		if err := decode(c.message, &request); err != nil {
			return err
		}
		return serve(c, ctx, request)
	}}
}

// decode ignores unknown fields, as newer SDKs add them.
func decode(message []byte, into any) error {
	if err := json.Unmarshal(message, into); err != nil {
		return failf(invalidArgument, "the request's message is malformed: %.200v", err)
	}
	return nil
}

func (c *call) serveRPC() {
	m, err := c.readRequest()
	if err != nil {
		Fail(c.w, c.r, err)
		return
	}
	if m.mediaType == unaryType {
		if err := c.try(c.r.Context(), m.serve); err != nil {
			Fail(c.w, c.r, err)
		}
		return
	}
	c.stream = &stream{w: c.w}
	defer c.stream.stopKeepalive()
	switch err := c.try(c.r.Context(), m.serve); {
	case !is(err, gone):
		c.stream.end(err)
	case !c.stream.stopKeepalive():
		Fail(c.w, c.r, err)
	case strings.HasSuffix(err.Error(), ourFault): // a broken stream would not say so
		c.stream.end(err)
	default:
		// On a broken stream the SDKs ask /health, and then report that the sandbox was killed.
		panic(http.ErrAbortHandler)
	}
}

// readRequest checks an RPC's envelope, and sets c.message.
func (c *call) readRequest() (m method, err error) {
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
func (c *call) timeout() (time.Duration, error) {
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
func (c *call) within(ctx context.Context, follow func(context.Context) error) error {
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

// persist repeats a long read while the node's driver is away, since the SDKs never attach again by
// themselves. Each attempt must go on where the last one stopped.
func persist(ctx context.Context, attempt func() error) error {
	const pause, patience, sound = 250 * time.Millisecond, api.DefaultRetryFor, 10 * time.Second
	for left := patience; ; left -= pause {
		began := time.Now()
		err := attempt()
		if took := time.Since(began); took > patience {
			left = patience // that was a stream at work, so this is a new outage
		} else {
			left -= min(took, sound)
		}
		if api.CodeOf(err) != api.CodeUnavailable || left <= 0 {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}
