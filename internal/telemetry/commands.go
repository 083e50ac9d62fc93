package telemetry

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress"
)

// maxProcesses bounds the open spans of a lease's processes, whose ends a node hears of only when a caller looks.
const maxProcesses = 256

// Commands makes the spans of one lease's commands, and of the egress that they cause. It is safe for
// concurrent use, and may be called with any lock held. A nil one makes none.
type Commands struct {
	tracer *tracer
	lease  []attribute.KeyValue

	mu sync.Mutex
	// execs and processes are running, oldest first. latest is the last of either to begin in this sandbox.
	execs, processes []*Command
	latest           *Command
}

// Command is the span of an exec or a process, by the GenAI conventions for a tool call. A nil one does nothing.
type Command struct {
	of   *Commands
	id   string
	span trace.Span

	// These are guarded by of.mu. egress counts the spans that were asked for under this one.
	egress         int
	stdout, stderr []byte
}

// NewCommands returns nil if tracing is off.
func NewCommands(tenant, lease string) *Commands {
	t := active.Load()
	if t == nil {
		return nil
	}
	return &Commands{tracer: t, lease: []attribute.KeyValue{name("paddock.tenant", tenant), name("paddock.lease.id", lease)}}
}

// Exec begins the span of a command that began at that time. p is empty for one that another driver started.
func (s *Commands) Exec(ctx context.Context, id string, p api.Program, began time.Time) *Command {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.beginLocked(ctx, "exec", id, p, began)
	s.execs = append(s.execs, c)
	return c
}

// StartProcess begins the span of a background process. It returns nil if that id has one.
func (s *Commands) StartProcess(ctx context.Context, id string, p api.Program) *Command {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.processLocked(id) != nil {
		return nil
	}
	if len(s.processes) == maxProcesses {
		s.processes[0].endLocked(nil, nil)
	}
	c := s.beginLocked(ctx, "process", id, p, time.Now())
	s.processes = append(s.processes, c)
	return c
}

// beginLocked also lists a command that is not traced, so that its egress is not put down to another.
func (s *Commands) beginLocked(ctx context.Context, tool, id string, p api.Program, began time.Time) *Command {
	c := &Command{of: s, id: id, span: trace.SpanFromContext(context.Background())}
	s.latest = c
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return c
	}
	_, c.span = s.tracer.Start(ctx, "execute_tool "+tool, trace.WithTimestamp(began), trace.WithAttributes(
		attribute.String("gen_ai.operation.name", "execute_tool"), attribute.String("gen_ai.tool.name", tool),
		attribute.String("gen_ai.tool.type", "function"), name("paddock.command.id", id), s.lease[0], s.lease[1],
	))
	if !c.span.IsRecording() {
		return c
	}
	if p.ID != "" {
		c.span.SetAttributes(name("gen_ai.tool.call.id", p.ID))
	}
	// With a space, it is more likely a whole command line, which is content.
	if len(p.Argv) > 0 && !strings.ContainsAny(p.Argv[0], " \t\n") {
		c.span.SetAttributes(name("process.executable.name", path.Base(p.Argv[0])))
	}
	if s.tracer.content && (p.Command != "" || len(p.Argv) > 0) {
		c.span.SetAttributes(arguments(p))
	}
	return c
}

// Process returns the open span of a process, or nil.
func (s *Commands) Process(id string) *Command {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.processLocked(id)
}

func (s *Commands) processLocked(id string) *Command {
	if i := slices.IndexFunc(s.processes, func(c *Command) bool { return c.id == id }); i >= 0 {
		return s.processes[i]
	}
	return nil
}

// EndProcesses says that the processes are gone, or out of this driver's sight.
func (s *Commands) EndProcesses() {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.latest = nil; len(s.processes) > 0; {
		s.processes[0].endLocked(nil, nil)
	}
}

// Heard keeps the start of a process's output, however many readers get it.
func (c *Command) Heard(stderr bool, offset int64, data []byte) {
	if c == nil || !c.of.tracer.content {
		return
	}
	c.of.mu.Lock()
	defer c.of.mu.Unlock()
	stream := &c.stdout
	if stderr {
		stream = &c.stderr
	}
	if offset == int64(len(*stream)) {
		*stream = append(*stream, data[:min(len(data), keptBytes-len(*stream))]...)
	}
}

// Exited ends the span of a process, unless exit is nil.
func (c *Command) Exited(exit *api.ProcessExit) {
	if c == nil || exit == nil {
		return
	}
	c.of.mu.Lock()
	defer c.of.mu.Unlock()
	c.endLocked(&api.ExecResult{
		ExitCode: &exit.ExitCode, TimedOut: exit.TimedOut, OOMKilled: exit.OOMKilled, Stdout: string(c.stdout), Stderr: string(c.stderr),
	}, nil)
}

// End ends the span with a result, a refusal, or neither if the outcome is unknown. Only the first end counts.
func (c *Command) End(result *api.ExecResult, refusal *api.Error) {
	if c == nil {
		return
	}
	c.of.mu.Lock()
	defer c.of.mu.Unlock()
	c.endLocked(result, refusal)
}

func (c *Command) endLocked(result *api.ExecResult, refusal *api.Error) {
	s, same := c.of, func(other *Command) bool { return other == c }
	s.execs, s.processes = slices.DeleteFunc(s.execs, same), slices.DeleteFunc(s.processes, same)
	if !c.span.IsRecording() {
		return
	}
	if omitted := c.egress - MaxEgressSpans; omitted > 0 {
		c.span.SetAttributes(attribute.Int("paddock.egress.omitted", omitted))
	}
	if result != nil {
		c.describe(result)
	} else if refusal != nil {
		fail(c.span, string(refusal.Code))
		if refusal.Fault != "" {
			c.span.SetAttributes(attribute.String("paddock.fault", string(refusal.Fault)))
		}
	}
	c.span.End()
}

func (c *Command) describe(r *api.ExecResult) {
	if r.ExitCode != nil {
		c.span.SetAttributes(attribute.Int("process.exit.code", *r.ExitCode))
	}
	if len(r.Disturbed) > 0 {
		c.span.SetAttributes(attribute.StringSlice("paddock.disturbed", r.Disturbed))
	}
	if c.of.tracer.content {
		c.span.SetAttributes(output(r))
	}
	switch {
	case r.TimedOut:
		fail(c.span, "timeout")
	case r.OOMKilled:
		fail(c.span, "oom_killed")
	case r.ExitCode != nil && *r.ExitCode != 0:
		fail(c.span, "nonzero_exit")
	}
}

const (
	// contentBytes bounds a command's text, and each stream of its output.
	contentBytes = 4 << 10
	// keptBytes also holds a token that begins within contentBytes.
	keptBytes = contentBytes + tokenBytes

	tokenBytes = 44
)

var tokenPattern = regexp.MustCompile(`(?:pdk|e2b)_[0-9a-fA-F]{40}`)

// tidy returns up to limit bytes of text, with no Paddock token. The result is UTF-8, since one string
// that is not would fail its whole batch.
func tidy(text string, limit int) string {
	text = text[:min(len(text), limit+tokenBytes)]
	if len(text) >= tokenBytes {
		text = tokenPattern.ReplaceAllLiteralString(text, strings.Repeat("*", tokenBytes))
	}
	// The copy lets go of what may be a megabyte of output.
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), limit)], "?"))
}

// arguments leaves out env and stdin, which are where callers put credentials.
func arguments(p api.Program) attribute.KeyValue {
	shown := struct {
		Command   string   `json:"command,omitempty"`
		Argv      []string `json:"argv,omitempty"`
		Truncated bool     `json:"truncated,omitempty"`
	}{Command: tidy(p.Command, contentBytes), Truncated: len(p.Command) > contentBytes}
	room := contentBytes
	for _, word := range p.Argv {
		if room > 0 {
			shown.Argv = append(shown.Argv, tidy(word, room))
		}
		room -= len(word) + 1
	}
	shown.Truncated = shown.Truncated || room < 0
	return object("gen_ai.tool.call.arguments", shown)
}

func output(r *api.ExecResult) attribute.KeyValue {
	stdout, stderr := r.Stdout, r.Stderr
	if r.Encoding == api.EncodingBase64 {
		stdout, stderr = decodeStart(stdout), decodeStart(stderr)
	}
	return object("gen_ai.tool.call.result", struct {
		Stdout    string `json:"stdout"`
		Stderr    string `json:"stderr"`
		Truncated bool   `json:"truncated,omitempty"`
	}{tidy(stdout, contentBytes), tidy(stderr, contentBytes), r.Truncated || max(len(stdout), len(stderr)) > contentBytes})
}

func decodeStart(text string) string {
	data, _ := base64.StdEncoding.DecodeString(text[:min(len(text), base64.StdEncoding.EncodedLen(keptBytes))]) // the node encoded it
	return string(data)
}

func object(key string, value any) attribute.KeyValue {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // it has only strings and booleans
	return attribute.String(key, strings.TrimSuffix(text.String(), "\n"))
}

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
