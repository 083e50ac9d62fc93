// Package otlptest runs the OpenTelemetry Collector's OTLP receiver on loopback, for tests and the benchmark.
package otlptest

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
)

// Span is a span as the receiver decoded it. Numbers are float64.
type Span struct {
	Trace, ID, Parent    string
	Name, Kind, Status   string
	Attributes, Resource map[string]any
	// Authorization is that header of the export.
	Authorization []string
}

// Receiver ends with Stop, or with the process that started it.
type Receiver struct {
	// GRPC and HTTP are its endpoints, as URLs.
	GRPC, HTTP string

	cmd     *exec.Cmd
	stdin   io.Closer
	reading sync.WaitGroup

	mu    sync.Mutex
	spans []Span
}

// Start builds the receiver if the cache lacks it, and returns once it listens. It must be called within the checkout.
func Start(ctx context.Context) (*Receiver, error) {
	root, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		return nil, fmt.Errorf("find the checkout: %w", err)
	}
	where := exec.CommandContext(ctx, "tools/run.sh", "where", "otlp")
	where.Dir, where.Stderr = strings.TrimSpace(string(root)), os.Stderr
	dir, err := where.Output()
	if err != nil {
		return nil, fmt.Errorf("build the OTLP receiver: %w", err)
	}
	addrs, err := freeAddrs(2)
	if err != nil {
		return nil, err
	}
	r := &Receiver{GRPC: "http://" + addrs[0], HTTP: "http://" + addrs[1]}
	r.cmd = exec.Command(strings.TrimSpace(string(dir))+"/otlp", "-grpc", addrs[0], "-http", addrs[1])
	r.cmd.Stderr = os.Stderr
	if r.stdin, err = r.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := r.cmd.StdoutPipe()
	if err == nil {
		err = r.cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	lines := bufio.NewReader(stdout)
	if _, err := lines.ReadString('\n'); err != nil {
		return nil, errors.Join(errors.New("the OTLP receiver did not start"), r.Stop())
	}
	r.reading.Go(func() { r.read(json.NewDecoder(lines)) })
	return r, nil
}

func freeAddrs(n int) (addrs []string, err error) {
	for range n {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer l.Close()
		addrs = append(addrs, l.Addr().String())
	}
	return addrs, nil
}

func (r *Receiver) read(decoder *json.Decoder) {
	for {
		var span Span
		if decoder.Decode(&span) != nil {
			return
		}
		r.mu.Lock()
		r.spans = append(r.spans, span)
		r.mu.Unlock()
	}
}

// Spans returns the spans so far whose names begin with prefix.
func (r *Receiver) Spans(prefix string) []Span {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.spans), func(s Span) bool { return !strings.HasPrefix(s.Name, prefix) })
}

// Stop ends the receiver. Spans then has all that it acknowledged.
func (r *Receiver) Stop() error {
	_ = r.stdin.Close() // Wait tells of a receiver that had died
	r.reading.Wait()
	return r.cmd.Wait()
}
