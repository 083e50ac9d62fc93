package egress

import (
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/paddock-rl/paddock/internal/egress/mask"
)

// maxZstdWindow is the limit that RFC 9659 sets for HTTP.
const maxZstdWindow = 8 << 20

// maskReply arranges that the guest reads reply without the secrets.
func maskReply(reply *http.Response, masks mask.Set) error {
	raw := reply.Body
	if reply.StatusCode == http.StatusSwitchingProtocols {
		conn, ok := raw.(io.ReadWriteCloser)
		if !ok || !strings.EqualFold(reply.Header.Get("Upgrade"), "websocket") {
			return errors.New("the upstream switched to a protocol other than WebSocket")
		}
		masks.Header(reply.Header)
		reply.Body = struct {
			io.Reader
			io.WriteCloser
		}{masks.WebSocket(conn), conn}
		return nil
	}
	plain, err := decode(reply)
	if err != nil {
		return err
	}
	reply.Body = &maskedBody{Reader: masks.Reader(plain), done: func() error {
		err := raw.Close()
		masks.Header(reply.Trailer)
		return err
	}}
	return nil
}

// decode returns the body of an upstream that compressed it although it was asked not to.
func decode(reply *http.Response) (io.Reader, error) {
	encoding := strings.ToLower(strings.Join(reply.Header.Values("Content-Encoding"), ","))
	empty := reply.ContentLength == 0 || reply.Request.Method == http.MethodHead ||
		reply.StatusCode == http.StatusNoContent || reply.StatusCode == http.StatusNotModified
	if encoding == "" || encoding == "identity" || empty {
		return reply.Body, nil
	}
	reply.Header.Del("Content-Encoding")
	reply.Header.Del("Content-Length")
	reply.ContentLength = -1
	switch encoding {
	case "gzip", "x-gzip":
		return gzip.NewReader(reply.Body)
	case "deflate":
		return zlib.NewReader(reply.Body)
	case "zstd":
		// With a concurrency of 1 the decoder starts no goroutine, and needs no Close.
		return zstd.NewReader(reply.Body, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	default:
		return nil, fmt.Errorf("the reply's Content-Encoding is not gzip, deflate or zstd, so it cannot be searched for secrets: %w", errors.ErrUnsupported)
	}
}

// maskedBody masks the trailers on Close, which ReverseProxy calls before it copies them.
type maskedBody struct {
	io.Reader
	done func() error
}

func (b *maskedBody) Close() error { return b.done() }

// maskedWriter masks the headers of final and informational replies alike.
type maskedWriter struct {
	http.ResponseWriter
	masks mask.Set
}

func (w maskedWriter) WriteHeader(status int) {
	w.masks.Header(w.Header())
	// net/http would add what the upstream left out.
	if _, ok := w.Header()["Content-Type"]; !ok && status >= http.StatusOK {
		w.Header()["Content-Type"] = nil
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w maskedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
