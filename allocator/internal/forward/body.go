package forward

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/routes"
)

const (
	// Many clients read no reply until they have written their whole body, and take a connection that
	// closes before then for a fault of the network. So a refused body is read on, within these bounds.
	drainTime           = 10 * time.Second
	drainBytes          = 1 << 30
	anonymousDrainBytes = 4 << 20

	// smallBody is a size that net/http reads to its end before it replies, keeping the connection.
	smallBody = 64 << 10
	// lastRead is how long a read of the caller's body may go on after any other reply.
	lastRead = 250 * time.Millisecond
)

// requestBody is a caller's body that may outlast the reply.
type requestBody struct {
	io.ReadCloser
	// whole is set once the body has been read to its end.
	whole atomic.Bool
	// kept, if set, is all of it.
	kept *bytes.Reader
	// uploading says that pump may have been started. Only the request's own goroutine uses it.
	uploading bool
	// begun says that it was, and can be read once the upload has finished.
	begun bool
	pump  sync.WaitGroup
}

func (b *requestBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if errors.Is(err, io.EOF) {
		b.whole.Store(true)
	}
	return n, err
}

// earlyReply watches for a reply that begins before the request's body has ended.
type earlyReply struct {
	http.ResponseWriter
	request *http.Request
	body    *requestBody
	drain   bool
}

func (w *earlyReply) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *earlyReply) WriteHeader(status int) {
	length, refused := w.request.ContentLength, status >= http.StatusBadRequest
	// HTTP/2 can end a request's stream without losing the reply.
	early := status >= http.StatusOK && w.request.ProtoMajor == 1 && !w.body.whole.Load()
	if early && (w.body.uploading || refused && (length < 0 || length > smallBody)) {
		// Otherwise net/http would hold the reply back for more of the body, or read the rest as the next request.
		w.Header().Set("Connection", "close")
		// A reply of unknown length ends only when the handler returns, and that must not wait.
		w.drain = refused && w.Header().Get("Content-Length") != ""
	}
	w.ResponseWriter.WriteHeader(status)
}

// ServeWithBody has next serve a request that has a body, and returns when that is no longer being read.
// Of a refused body it reads less unless the request is authenticated.
func ServeWithBody(w http.ResponseWriter, r *http.Request, next http.HandlerFunc, authenticated func(*http.Request) bool) {
	body, control := &requestBody{ReadCloser: r.Body}, http.NewResponseController(w)
	r = r.WithContext(r.Context()) // net/http looks at the body of the original.
	r.Body = body
	defer func() {
		if body.uploading && !body.whole.Load() {
			_ = control.SetReadDeadline(time.Now().Add(lastRead))
		}
		body.pump.Wait()
	}()
	reply := &earlyReply{ResponseWriter: w, request: r, body: body}
	next(reply, r)
	if !reply.drain || control.Flush() != nil || control.SetReadDeadline(time.Now().Add(drainTime)) != nil {
		return
	}
	limit := int64(drainBytes)
	if !authenticated(r) {
		limit = anonymousDrainBytes
	}
	_, _ = io.CopyN(io.Discard, body, limit) // However it ends, the connection is closed next.
}

// keep reads a body that a node would read whole anyway, or a small one, so that it can be sent again.
func (c call) keep(w http.ResponseWriter) error {
	if c.body == nil || c.body.kept != nil || c.route == routes.CallPort || c.route.Body == routes.Bytes && (c.ContentLength < 0 || c.ContentLength > smallBody) {
		return nil
	}
	kept, err := httpio.ReadBody(w, c.body, httpio.MaxBody(c.route))
	if err != nil {
		return err
	}
	c.body.kept = bytes.NewReader(kept)
	return nil
}

var errNodeHungUp = errors.New("the node closed the connection")

// upload carries a caller's body to a node through a pipe. The transport reports nothing until its
// read of the body returns, and a caller that streams stdin can be silent for hours. The pipe lets
// that read end when the node's connection does. A nil upload stands for a call with no body, or a kept one.
//
// The body is not touched until the node asks for it with 100 Continue. So if the lease has left that
// node, the body is whole for the next.
type upload struct {
	*io.PipeReader
	in    *io.PipeWriter
	body  *requestBody
	begin sync.Once
	stop  func() bool
}

func newUpload(w http.ResponseWriter, body *requestBody) *upload {
	if body == nil || body.kept != nil {
		return nil
	}
	// A node may answer before it has read everything. HTTP/2 allows that anyway, and says so by an error.
	_ = http.NewResponseController(w).EnableFullDuplex()
	u := &upload{body: body}
	u.PipeReader, u.in = io.Pipe()
	body.uploading = true
	return u
}

func (u *upload) Read(p []byte) (int, error) {
	u.begin.Do(func() {
		u.body.begun = true
		u.body.pump.Go(func() {
			buffer := buffers{}.Get()
			defer buffers{}.Put(buffer)
			_, err := io.CopyBuffer(u.in, u.body, buffer)
			u.in.CloseWithError(err)
		})
	})
	return u.PipeReader.Read(p)
}

// request returns c's request with ctx, and with a body for one attempt.
func (u *upload) request(ctx context.Context, c call) *http.Request {
	if u == nil {
		return c.again(ctx)
	}
	r := c.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		u.stop = nodeapi.AfterClose(info.Conn, func() { u.in.CloseWithError(errNodeHungUp) })
	}}))
	r.Body = u
	return r
}

// again returns the request with ctx, and with its kept body from the start.
func (c call) again(ctx context.Context) *http.Request {
	r := c.WithContext(ctx)
	if c.body != nil && c.body.kept != nil {
		fresh := *c.body.kept
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(&fresh), fresh.Size(), nil
	}
	return r
}

// finish makes the pump end once its present read returns. ServeWithBody waits for that.
func (u *upload) finish() {
	if u == nil {
		return
	}
	u.begin.Do(func() {})
	if u.stop != nil {
		u.stop()
	}
	u.in.CloseWithError(errNodeHungUp)
}

// spent says whether a node has had some of the body, which then cannot be sent to another.
func (b *requestBody) spent() bool { return b != nil && b.begun }

// unprompted keeps a node's 100 Continue from the caller, which may not expect one.
type unprompted struct{ http.ResponseWriter }

func (w unprompted) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w unprompted) WriteHeader(status int) {
	if status != http.StatusContinue {
		w.ResponseWriter.WriteHeader(status)
	}
}
