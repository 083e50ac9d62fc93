// Package telemetry makes the OpenTelemetry spans of allocators and nodes, and exports them by OTLP.
//
// The standard variables configure a process as a whole, so there is one tracer for it. Until Start has
// found a collector there is none: a caller's context is passed on, and no span is made.
package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"

	"github.com/paddock-rl/paddock/internal/version"
)

// flushTimeout is what a process that is ending gives the collector. Nomad kills a plugin after two seconds.
const flushTimeout = time.Second

type tracer struct {
	trace.Tracer
	// content puts the text and the output of commands into their spans.
	content bool
}

var active atomic.Pointer[tracer]

// Start begins to export spans, if the environment names a collector. stop sends the last of them.
// A bad setting is logged and leaves tracing off, since it must not keep leases from being served.
func Start(service string, logger hclog.Logger) (stop func()) {
	exporter, err := newExporter()
	if err != nil {
		logger.Error("tracing is off", "error", err)
	}
	if err != nil || exporter == nil {
		return func() {}
	}
	seldom := &rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		seldom.Do(func() { logger.Warn("tracing is impaired", "error", err) })
	}))
	self, err := resource.New(context.Background(),
		resource.WithAttributes(attribute.String("service.name", service), attribute.String("service.version", version.String())),
		resource.WithHost(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		logger.Warn("spans will lack some resource attributes", "error", err)
	}
	// The batcher drops what its queue has no room for, so no call waits for the collector.
	provider := sdk.NewTracerProvider(sdk.WithBatcher(exporter), sdk.WithResource(self))
	active.Store(&tracer{
		Tracer:  provider.Tracer("github.com/paddock-rl/paddock"),
		content: slices.Contains([]string{"true", "span_only", "span_and_event"}, setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")),
	})
	return func() {
		active.Store(nil)
		ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			logger.Warn("the last spans were not exported", "error", err)
		}
	}
}

func setting(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv(name))) }

// otlpSetting returns the variable for traces if that is set, and else the one for all signals.
func otlpSetting(suffix string) (name, value string) {
	name = "OTEL_EXPORTER_OTLP_TRACES_" + suffix
	if setting(name) == "" {
		name = "OTEL_EXPORTER_OTLP_" + suffix
	}
	return name, setting(name)
}

// newExporter returns nil if the environment asks for none. The exporters read most variables themselves.
func newExporter() (sdk.SpanExporter, error) {
	name, endpoint := otlpSetting("ENDPOINT")
	switch kind := setting("OTEL_TRACES_EXPORTER"); {
	case setting("OTEL_SDK_DISABLED") == "true", kind == "none", kind == "" && endpoint == "":
		return nil, nil
	case kind != "" && !slices.Contains(strings.Split(strings.ReplaceAll(kind, " ", ""), ","), "otlp"):
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER must be otlp or none, not %q", kind)
	}
	// An exporter would fall back on localhost. The value is not quoted, since it may hold a password.
	if u, err := url.Parse(endpoint); endpoint != "" && (err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https") {
		return nil, fmt.Errorf("%s is not of the form http://HOST:PORT or https://HOST:PORT", name)
	}
	switch name, protocol := otlpSetting("PROTOCOL"); cmp.Or(protocol, "http/protobuf") {
	case "grpc":
		return otlptracegrpc.New(context.Background())
	case "http/protobuf", "http/json":
		return otlptracehttp.New(context.Background())
	default:
		return nil, fmt.Errorf("%s must be http/protobuf, http/json or grpc, not %q", name, protocol)
	}
}

// FromEnv returns ctx within the span that TRACEPARENT and TRACESTATE name, if they name one.
func FromEnv(ctx context.Context) context.Context {
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{
		"traceparent": strings.TrimSpace(os.Getenv("TRACEPARENT")), "tracestate": os.Getenv("TRACESTATE"),
	})
}

// Parent is a span as the header traceparent names it, and so can be kept on disk. It may be empty.
type Parent string

// ParentOf returns the span of ctx.
func ParentOf(ctx context.Context) Parent {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return ""
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return Parent(carrier["traceparent"])
}

// Context returns a context within the span.
func (p Parent) Context() context.Context {
	return propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": string(p)})
}

// TraceID returns the trace of ctx in hex, or "".
func TraceID(ctx context.Context) string {
	if span := trace.SpanContextFromContext(ctx); span.IsValid() {
		return span.TraceID().String()
	}
	return ""
}

func fail(span trace.Span, kind string) {
	span.SetAttributes(attribute.String("error.type", kind))
	span.SetStatus(codes.Error, "")
}

// name is an attribute for a short text from a caller or a guest.
func name(key, text string) attribute.KeyValue { return attribute.String(key, tidy(text, 256)) }
