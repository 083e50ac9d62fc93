package leasehttp

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/guest"
)

// shownBytes is the largest download whose content is recorded: enough for a reward, or a short report.
const shownBytes = 4 << 10

// recorded makes a route's calls part of the trajectory, with the request's body or, for a KindRead, the reply's.
func recorded(kind api.RecordKind, serve handler) handler {
	return func(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
		if !l.Recorded() {
			return serve(w, r, l)
		}
		var body sample
		shown := api.MaxRecordedBytes
		if kind == api.KindRead {
			w, shown = sampledReply{w, &body}, shownBytes
		} else {
			r = r.WithContext(r.Context()) // the server goes on with the body that it made
			r.Body = sampledBody{io.TeeReader(r.Body, &body), r.Body}
		}
		call := callOf(r)
		call.BeganAt = time.Now().UTC()
		err := serve(w, r, l)
		refusal, _ := errors.AsType[*api.Error](err)
		// A process keeps the input that it got before its caller hung up.
		fed := refusal == nil && body.total > 0 && strings.HasSuffix(r.URL.Path, "/stdin")
		// A call that asks for a retry is recorded when it is repeated.
		if err == nil || fed || refusal != nil && !refusal.Retryable {
			l.Record(api.Record{Kind: kind, Call: body.describe(call, shown), Error: refusal})
		}
		return err
	}
}

// noted records that a route was called, and nothing of what was said.
func noted(serve handler) handler {
	return func(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
		call := callOf(r)
		call.Omitted = true
		l.Record(api.Record{Kind: api.KindCall, Call: call})
		return serve(w, r, l)
	}
}

func callOf(r *http.Request) *api.Call {
	route := strings.TrimPrefix(r.URL.RequestURI(), "/v1/leases/"+r.PathValue("id"))
	return &api.Call{Method: r.Method, Route: route, Path: r.URL.Query().Get("path")}
}

// sample keeps what is written to it, unless that is more than api.MaxRecordedBytes.
type sample struct {
	data  []byte
	total int64
}

func (s *sample) Write(p []byte) (int, error) {
	if s.total += int64(len(p)); s.total <= api.MaxRecordedBytes {
		s.data = append(s.data, p...)
	} else {
		s.data = nil
	}
	return len(p), nil
}

func (s *sample) describe(call *api.Call, shown int) *api.Call {
	call.Bytes, call.Omitted = s.total, s.total > int64(shown)
	if len(s.data) > 0 {
		call.SHA256 = fmt.Sprintf("%x", sha256.Sum256(s.data))
	}
	switch {
	case call.Omitted:
	case utf8.Valid(s.data) && bytes.IndexByte(s.data, 0) < 0:
		call.Content = string(s.data)
	default:
		call.Content, call.Encoding = base64.StdEncoding.EncodeToString(s.data), api.EncodingBase64
	}
	return call
}

type sampledBody struct {
	io.Reader
	io.Closer
}

type sampledReply struct {
	http.ResponseWriter
	body *sample
}

func (w sampledReply) Write(p []byte) (int, error) {
	_, _ = w.body.Write(p) // it never fails
	return w.ResponseWriter.Write(p)
}

func (w sampledReply) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// heard is the start of what one reader got of a process's output.
type heard struct {
	stdout, stderr []byte
	truncated      bool
}

func (h *heard) add(c guest.Chunk) {
	stream := &h.stdout
	if c.Stderr {
		stream = &h.stderr
	}
	room := api.DefaultOutputBytes - len(*stream)
	*stream, h.truncated = append(*stream, c.Data[:min(room, len(c.Data))]...), h.truncated || len(c.Data) > room
}

// record notes the output, and how the process ended if the reader stayed until then.
func (h *heard) record(r *http.Request, l *lease.Lease, exit *api.ProcessExit) {
	result := &api.ExecResult{
		ID: r.PathValue("process"), Truncated: h.truncated, Disturbed: []string{},
		Stdout: strings.ToValidUTF8(string(h.stdout), "\uFFFD"), Stderr: strings.ToValidUTF8(string(h.stderr), "\uFFFD"),
	}
	if exit != nil {
		result.ExitCode, result.Signal, result.TimedOut, result.OOMKilled = &exit.ExitCode, exit.Signal, exit.TimedOut, exit.OOMKilled
		result.Disturbed = append(result.Disturbed, exit.Disturbed...)
	}
	l.Record(api.Record{Kind: api.KindOutput, ID: result.ID, Call: callOf(r), Result: result})
}
