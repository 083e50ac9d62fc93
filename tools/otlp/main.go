// Command otlp is the OpenTelemetry Collector's OTLP receiver with nothing behind it, for tests and the benchmark.
// It prints "ready", then a line of JSON for each span, and ends with its standard input.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"sync"

	"go.opentelemetry.io/collector/client"
	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	tracenoop "go.opentelemetry.io/otel/trace/noop"
	"go.uber.org/zap"
)

type object = map[string]any

type host struct{}

func (host) GetExtensions() map[component.ID]component.Component { return nil }

func main() {
	grpcAddr, httpAddr := flag.String("grpc", "", "the `address` for gRPC"), flag.String("http", "", "the `address` for HTTP")
	flag.Parse()
	if err := serve(*grpcAddr, *httpAddr); err != nil {
		log.Fatal("otlp: ", err)
	}
}

func serve(grpcAddr, httpAddr string) error {
	factory := otlpreceiver.NewFactory()
	config := factory.CreateDefaultConfig()
	err := confmap.NewFromStringMap(object{"protocols": object{
		"grpc": object{"endpoint": grpcAddr, "include_metadata": true},
		"http": object{"endpoint": httpAddr, "include_metadata": true},
	}}).Unmarshal(config)
	if err != nil {
		return err
	}
	var printing sync.Mutex
	printer, err := consumer.NewTraces(func(ctx context.Context, traces ptrace.Traces) error {
		printing.Lock()
		defer printing.Unlock()
		return printSpans(traces, client.FromContext(ctx).Metadata.Get("authorization"))
	})
	if err != nil {
		return err
	}
	ctx := context.Background()
	r, err := factory.CreateTraces(ctx, receiver.Settings{
		ID: component.NewID(factory.Type()),
		TelemetrySettings: component.TelemetrySettings{
			Logger: zap.NewNop(), TracerProvider: tracenoop.NewTracerProvider(), MeterProvider: metricnoop.NewMeterProvider(),
		},
	}, config, printer)
	if err != nil {
		return err
	}
	printing.Lock()
	if err := r.Start(ctx, host{}); err != nil {
		return err
	}
	fmt.Println("ready")
	printing.Unlock()
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func printSpans(traces ptrace.Traces, authorization []string) error {
	encoder := json.NewEncoder(os.Stdout)
	for _, resource := range traces.ResourceSpans().All() {
		for _, scope := range resource.ScopeSpans().All() {
			for _, span := range scope.Spans().All() {
				err := encoder.Encode(object{
					"Trace": span.TraceID().String(), "ID": span.SpanID().String(), "Parent": span.ParentSpanID().String(),
					"Name": span.Name(), "Kind": span.Kind().String(), "Status": span.Status().Code().String(),
					"Attributes": span.Attributes().AsRaw(),
					"Resource":   resource.Resource().Attributes().AsRaw(), "Authorization": authorization,
				})
				if err != nil {
					return err
				}
			}
		}
	}
	return nil
}
