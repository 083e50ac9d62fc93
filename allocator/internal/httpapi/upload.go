package httpapi

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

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
func (u *upload) request(ctx context.Context, c request) *http.Request {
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
func (c request) again(ctx context.Context) *http.Request {
	r := c.WithContext(ctx)
	if c.body != nil && c.body.kept != nil {
		fresh := *c.body.kept
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(&fresh), fresh.Size(), nil
	}
	return r
}

// finish makes the pump end once its present read returns. serveWithBody waits for that.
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
