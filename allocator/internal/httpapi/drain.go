package httpapi

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Many clients read no reply until they have written their whole body, and take a connection that
	// closes before then for a fault of the network. So a refused body is read on, within these bounds.
	drainTime          = 10 * time.Second
	drainBytes         = 1 << 30
	strangerDrainBytes = 4 << 20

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

// serveWithBody serves a request that has a body, and returns when that is no longer being read.
func (s *Server) serveWithBody(w http.ResponseWriter, r *http.Request) {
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
	s.dispatch(reply, r)
	if !reply.drain || control.Flush() != nil || control.SetReadDeadline(time.Now().Add(drainTime)) != nil {
		return
	}
	limit := int64(drainBytes)
	if _, err := s.authenticate(r); err != nil {
		limit = strangerDrainBytes
	}
	_, _ = io.CopyN(io.Discard, body, limit) // However it ends, the connection is closed next.
}
