package telemetry

import (
	"context"
	"net/http"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/paddock-rl/paddock/internal/egress"
)

// MaxEgressSpans is how many spans of egress one command may have. Only callers start commands,
// so this bounds the spans that a guest can cause.
const MaxEgressSpans = 256

// Watch returns hooks with those added that make spans of a sandbox's egress.
func (s *Commands) Watch(hooks egress.Hooks) egress.Hooks {
	if s != nil {
		hooks.Connecting, hooks.Requesting = s.connecting, s.requesting
	}
	return hooks
}

// beginEgress returns nil for what gets no span. The guest has no say in the parent: that is the newest exec
// that is running, else the newest process, else the last command to begin, which may have left a daemon.
func (s *Commands) beginEgress(spanName string) trace.Span {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.latest
	if n := len(s.execs); n > 0 {
		c = s.execs[n-1]
	} else if n := len(s.processes); n > 0 {
		c = s.processes[n-1]
	}
	if c == nil || !c.span.SpanContext().IsSampled() {
		return nil
	}
	c.egress++
	if c.egress > MaxEgressSpans {
		return nil
	}
	ctx := trace.ContextWithSpan(context.Background(), c.span)
	_, span := s.tracer.Start(ctx, spanName, trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(s.lease...))
	return span
}

func (s *Commands) connecting() func(egress.Record) {
	span := s.beginEgress("egress connect")
	if span == nil {
		return func(egress.Record) {}
	}
	return func(r egress.Record) {
		span.SetAttributes(name("server.address", r.Host), attribute.String("paddock.egress.verdict", string(r.Verdict)))
		if r.Port == 0 {
			span.SetName("egress lookup")
		} else {
			span.SetAttributes(attribute.Int("server.port", int(r.Port)),
				attribute.Int64("paddock.egress.bytes_sent", r.BytesSent), attribute.Int64("paddock.egress.bytes_received", r.BytesReceived))
		}
		if r.Reason != "" {
			span.SetAttributes(name("paddock.egress.reason", r.Reason))
		}
		if r.Verdict != egress.VerdictAllowed {
			fail(span, string(r.Verdict))
		}
		span.End()
	}
}

func (s *Commands) requesting(r egress.Request) func(status int) {
	method := knownMethod(r.Method)
	span := s.beginEgress("egress " + method)
	if span == nil {
		return func(int) {}
	}
	span.SetAttributes(attribute.String("http.request.method", method), attribute.String("url.scheme", r.Scheme),
		name("server.address", r.Host), attribute.Int("server.port", int(r.Port)))
	return func(status int) {
		defer span.End()
		if status == 0 {
			fail(span, "aborted")
			return
		}
		span.SetAttributes(attribute.Int("http.response.status_code", status))
		if status >= http.StatusBadRequest {
			fail(span, strconv.Itoa(status))
		}
	}
}
