package api

import (
	"context"
	"net/http"

	"go.opentelemetry.io/otel/propagation"
)

// SendTrace names the OpenTelemetry span of ctx, if it has one, in the headers traceparent and tracestate.
func SendTrace(ctx context.Context, header http.Header) {
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(header))
}

// DropTrace takes a caller's trace off a request that goes into a sandbox.
func DropTrace(header http.Header) {
	for _, name := range []string{"Traceparent", "Tracestate", "Baggage"} {
		delete(header, name)
	}
}
