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
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/routes"
)

// shownBytes is the largest download whose content is recorded: enough for a reward, or a short report.
const shownBytes = 4 << 10

// recorded makes a route's calls part of the trajectory, as its Record says.
func recorded(route *routes.Route, serve handler) handler {
	switch route.Record {
	case "":
		return serve
	case routes.RecordOpaque:
		return func(w http.ResponseWriter, r request) error {
			call := callOf(r)
			call.Omitted = true
			r.lease.Record(api.Record{Kind: api.KindCall, Call: call})
			return serve(w, r)
		}
	default:
		return recordedWithBody(api.RecordKind(route.Record), serve)
	}
}

// recordedWithBody records a call at its end, with the request's body or, for a KindRead, the reply's.
func recordedWithBody(kind api.RecordKind, serve handler) handler {
	return func(w http.ResponseWriter, r request) error {
		if !r.lease.Recorded() {
			return serve(w, r)
		}
		var body sample
		shown := api.MaxRecordedBytes
		if kind == api.KindRead {
			w, shown = sampledReply{w, &body}, shownBytes
		} else {
			r.Request = r.WithContext(r.Context()) // a copy, so that net/http keeps its original Body
			r.Body = sampledBody{io.TeeReader(r.Body, &body), r.Body}
		}
		call := callOf(r)
		call.BeganAt = time.Now().UTC()
		err := serve(w, r)
		refusal, _ := errors.AsType[*api.Error](err)
		// A process keeps the input that it got before its caller hung up.
		fed := refusal == nil && body.total > 0 && r.route == routes.WriteStdin
		// A call that asks for a retry is recorded when it is repeated.
		if err == nil || fed || refusal != nil && !refusal.Retryable {
			r.lease.Record(api.Record{Kind: kind, Call: body.describe(call, shown), Error: refusal})
		}
		return err
	}
}

func callOf(r request) *api.Call {
	route := strings.TrimPrefix(r.URL.RequestURI(), "/v1/leases/"+r.PathValue("id"))
	return &api.Call{Method: r.Method, Route: route, Path: r.URL.Query().Get("path")}
}

// sample keeps what is written to it, unless that is more than api.MaxRecordedBytes.
type sample struct {
	data  []byte
	total int64
}

func (s *sample) Write(p []byte) (int, error) {
	s.total += int64(len(p))
	if s.total <= api.MaxRecordedBytes {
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

// outputSample is the start of what one reader got of a process's output.
type outputSample struct {
	stdout, stderr []byte
	truncated      bool
}

func (h *outputSample) add(c guest.Chunk) {
	stream := &h.stdout
	if c.Stderr {
		stream = &h.stderr
	}
	room := api.DefaultOutputBytes - len(*stream)
	*stream = append(*stream, c.Data[:min(room, len(c.Data))]...)
	h.truncated = h.truncated || len(c.Data) > room
}

// record notes the output, and how the process ended if the reader stayed until then.
func (h *outputSample) record(r request, exit *api.ProcessExit) {
	result := &api.ExecResult{
		ID: r.PathValue("process"), Truncated: h.truncated, Disturbed: []string{},
		Stdout: strings.ToValidUTF8(string(h.stdout), "\uFFFD"), Stderr: strings.ToValidUTF8(string(h.stderr), "\uFFFD"),
	}
	if exit != nil {
		result.ExitCode, result.Signal = &exit.ExitCode, exit.Signal
		result.TimedOut, result.OOMKilled = exit.TimedOut, exit.OOMKilled
		result.Disturbed = append(result.Disturbed, exit.Disturbed...)
	}
	r.lease.Record(api.Record{Kind: api.KindOutput, ID: result.ID, Call: callOf(r), Result: result})
}
