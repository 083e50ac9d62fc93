package telemetry

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// reply watches the reply to a request, which has a span once it is admitted.
type reply struct {
	http.ResponseWriter
	began  time.Time
	status int
	span   trace.Span
}

type replyKey struct{}

func (r *reply) Unwrap() http.ResponseWriter { return r.ResponseWriter }

func (r *reply) WriteHeader(status int) {
	if r.status < http.StatusOK {
		r.status = status
	}
	r.ResponseWriter.WriteHeader(status)
}

func (r *reply) Write(p []byte) (int, error) {
	r.status = max(r.status, http.StatusOK)
	return r.ResponseWriter.Write(p)
}

// Handler lets Admit and Follow make spans for the requests of next, and ends those.
func Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if active.Load() == nil {
			next.ServeHTTP(w, r)
			return
		}
		watched, aborted := &reply{ResponseWriter: w, began: time.Now()}, true
		defer func() { watched.end(aborted) }()
		next.ServeHTTP(watched, r.WithContext(context.WithValue(r.Context(), replyKey{}, watched)))
		aborted = false
	})
}

func (r *reply) end(aborted bool) {
	if r.span == nil {
		return
	}
	if r.status != 0 { // a tunnel writes its own
		r.span.SetAttributes(attribute.Int("http.response.status_code", r.status))
	}
	if aborted {
		fail(r.span, "aborted")
	} else if r.status >= http.StatusInternalServerError {
		fail(r.span, strconv.Itoa(r.status))
	}
	r.span.End()
}

// Admit returns r within a span, which goes on with the caller's trace or else begins one. It is for a
// request whose token has been accepted, so that no stranger can make a span or choose its parent.
// route is a pattern: the URL itself may be signed, and is never recorded.
func Admit(r *http.Request, route, tenant string) *http.Request {
	ctx := r.Context()
	if r.Header["Traceparent"] != nil {
		ctx = propagation.TraceContext{}.Extract(ctx, propagation.HeaderCarrier(r.Header))
	}
	if t := active.Load(); t != nil {
		if watched, ok := ctx.Value(replyKey{}).(*reply); ok && watched.span == nil {
			method, route := knownMethod(r.Method), tidy(route, 256)
			ctx, watched.span = t.Start(ctx, method+" "+route, trace.WithSpanKind(trace.SpanKindServer), trace.WithTimestamp(watched.began))
			watched.describe(method, route, tenant, r.PathValue("id"))
		}
	}
	if ctx == r.Context() {
		return r
	}
	return r.WithContext(ctx)
}

func (r *reply) describe(method, route, tenant, lease string) {
	if !r.span.IsRecording() {
		return
	}
	r.span.SetAttributes(attribute.String("http.request.method", method), attribute.String("http.route", route))
	if tenant != "" {
		r.span.SetAttributes(name("paddock.tenant", tenant))
	}
	if lease != "" {
		r.span.SetAttributes(name("paddock.lease.id", lease))
	}
}

// Follow is Admit for a call from within Paddock. It begins no trace, so probes and watches have no spans.
func Follow(r *http.Request, route, tenant string) *http.Request {
	if r.Header["Traceparent"] == nil {
		return r
	}
	return Admit(r, route, tenant)
}

// Route returns the path of the pattern that a ServeMux chose for r.
func Route(r *http.Request) string { return r.Pattern[max(0, strings.IndexByte(r.Pattern, '/')):] }

var methods = []string{"GET", "POST", "PUT", "DELETE", "HEAD", "PATCH", "OPTIONS", "CONNECT", "TRACE"}

func knownMethod(method string) string {
	if slices.Contains(methods, method) {
		return method
	}
	return "_OTHER"
}
