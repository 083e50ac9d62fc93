package telemetry_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/telemetry/otlptest"
)

const (
	traceID  = "4bf92f3577b34da6a3ce929d0e0e4736"
	callerID = "00f067aa0ba902b7"
	sampled  = telemetry.Parent("00-" + traceID + "-" + callerID + "-01")
	endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT="
	content  = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true"
	token    = "pdk_0123456789abcdef0123456789abcdef01234567"
)

// start starts tracing with those variables and no other of OpenTelemetry's.
func start(t *testing.T, env ...string) (stop func(), log func() string) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
			os.Unsetenv(name)
		}
	}
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	// An export that is stuck can still log after the stop.
	var mu sync.Mutex
	var text bytes.Buffer
	return telemetry.Start("test", hclog.New(&hclog.LoggerOptions{Output: &text, Mutex: &mu})), func() string {
		mu.Lock()
		defer mu.Unlock()
		return text.String()
	}
}

// collect returns the spans that work makes, as the real receiver got them. GRPC in env stands for its address.
func collect(t *testing.T, work func(), env ...string) *otlptest.Receiver {
	t.Helper()
	receiver, err := otlptest.Start(t.Context())
	require.NoError(t, err)
	defer func() { assert.NoError(t, receiver.Stop()) }()
	all := []string{endpoint + receiver.HTTP, "OTEL_BSP_SCHEDULE_DELAY=10"}
	for _, entry := range env {
		all = append(all, strings.Replace(entry, "GRPC", receiver.GRPC, 1))
	}
	stop, _ := start(t, all...)
	defer stop()
	work()
	// Spans go in order. To wait for a last one does not depend on the time that stop allows.
	telemetry.NewCommands("t", "last").Exec(sampled.Context(), "last", api.Program{}, time.Now()).End(nil, nil)
	require.Eventually(t, func() bool { return byID(receiver)["last"].ID != "" }, 2*time.Minute, 10*time.Millisecond)
	return receiver
}

func byID(receiver *otlptest.Receiver) map[string]otlptest.Span {
	spans := map[string]otlptest.Span{}
	for _, span := range receiver.Spans("execute_tool") {
		spans[span.Attributes["paddock.command.id"].(string)] = span
	}
	return spans
}

func exec(parent telemetry.Parent, id string, p api.Program, result api.ExecResult) {
	telemetry.NewCommands("tenant", "lease").Exec(parent.Context(), id, p, time.Now()).End(&result, nil)
}

func TestEachProtocolCarriesTheStandardSettings(t *testing.T) {
	for protocol, env := range map[string][]string{
		"": nil, "http/json": nil, "grpc": {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=GRPC"},
	} {
		t.Run(protocol, func(t *testing.T) {
			spans := byID(collect(t, func() {
				exec(sampled, "call", api.Program{ID: "call", Argv: []string{"/bin/cat", "private"}}, api.ExecResult{ExitCode: new(3), Stdout: "private"})
				exec(sampled[:len(sampled)-1]+"0", "unsampled", api.Program{}, api.ExecResult{})
			}, append(env, "OTEL_EXPORTER_OTLP_PROTOCOL="+protocol, "OTEL_EXPORTER_OTLP_HEADERS=authorization=Bearer%20x",
				"OTEL_SERVICE_NAME=mine", "OTEL_RESOURCE_ATTRIBUTES=team=rl")...))
			require.NotContains(t, spans, "unsampled")
			span := spans["call"]
			require.Equal(t, []any{traceID, callerID, "execute_tool exec", "Internal", "Error", []string{"Bearer x"}, "mine", "rl"},
				[]any{span.Trace, span.Parent, span.Name, span.Kind, span.Status, span.Authorization, span.Resource["service.name"], span.Resource["team"]})
			require.Equal(t, map[string]any{
				"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "exec", "gen_ai.tool.type": "function", "gen_ai.tool.call.id": "call",
				"process.executable.name": "cat", "process.exit.code": 3.0, "error.type": "nonzero_exit",
				"paddock.tenant": "tenant", "paddock.lease.id": "lease", "paddock.command.id": "call",
			}, span.Attributes, "content is opt-in")
		})
	}
}

func TestTheSamplerFollowsItsVariable(t *testing.T) {
	spans := byID(collect(t, func() {
		exec(sampled[:len(sampled)-1]+"0", "unsampled", api.Program{}, api.ExecResult{})
	}, "OTEL_TRACES_SAMPLER=always_on"))
	require.Contains(t, spans, "unsampled")
}

func TestTracingIsOffUnlessItIsSetUp(t *testing.T) {
	const set = endpoint + "http://127.0.0.1:1"
	for _, c := range []struct {
		env    []string
		logged string
	}{
		{nil, "^$"},
		{[]string{"OTEL_SERVICE_NAME=x", "OTEL_TRACES_SAMPLER=always_on"}, "^$"},
		{[]string{set, "OTEL_SDK_DISABLED=TRUE"}, "^$"},
		{[]string{set, "OTEL_TRACES_EXPORTER=none"}, "^$"},
		{[]string{set, "OTEL_TRACES_EXPORTER=zipkin"}, "OTEL_TRACES_EXPORTER must be"},
		{[]string{set, "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=udp"}, "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be"},
		{[]string{endpoint + "me:password@127.0.0.1:1"}, "OTEL_EXPORTER_OTLP_ENDPOINT is not of the form"},
	} {
		stop, log := start(t, c.env...)
		assert.Nil(t, telemetry.NewCommands("tenant", "lease"), c.env)
		request := httptest.NewRequest("GET", "/", nil)
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			ctx := telemetry.Admit(request, "/", "tenant").Context()
			telemetry.NewCommands("tenant", "lease").Exec(ctx, telemetry.TraceID(ctx), api.Program{}, time.Time{}).End(nil, nil)
		}))
		request.Header.Set("Traceparent", string(sampled))
		assert.Equal(t, sampled, telemetry.ParentOf(telemetry.Admit(request, "/", "tenant").Context()), "the context is still passed on")
		stop()
		assert.Regexp(t, c.logged, log())
		assert.NotContains(t, log(), "password")
	}
}

func TestASilentCollectorHoldsNothingUp(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer silent.Close()
	stop, log := start(t, endpoint+"http://"+silent.Addr().String(), "OTEL_BSP_MAX_QUEUE_SIZE=8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1",
		"OTEL_EXPORTER_OTLP_TIMEOUT=3600000", "OTEL_BSP_EXPORT_TIMEOUT=3600000")
	exec(sampled, "first", api.Program{}, api.ExecResult{})
	conn, err := silent.Accept()
	require.NoError(t, err)
	defer conn.Close()
	for range 1000 {
		exec(sampled, "more", api.Program{}, api.ExecResult{})
	}
	stop()
	require.Contains(t, log(), "the last spans were not exported")
}

func TestContentIsBoundedTextWithNoToken(t *testing.T) {
	piece := rapid.OneOf(rapid.SampledFrom([]string{token, "\xff", "é", strings.Repeat("x", 4070)}), rapid.String())
	text := rapid.Map(rapid.SliceOfN(piece, 1, 5), func(pieces []string) string { return strings.Join(pieces, "") })
	const cases = 100
	spans := byID(collect(t, func() {
		for i := range cases {
			a, b := text.Example(2*i), text.Example(2*i+1)
			exec(sampled, fmt.Sprint(i), api.Program{ID: a, Command: a + ";", Env: map[string]string{"A": "private"}}, api.ExecResult{Stdout: a, Stderr: b})
			exec(sampled, fmt.Sprint(cases+i), api.Program{Argv: []string{a, b, a}},
				api.ExecResult{Stdout: base64.StdEncoding.EncodeToString([]byte(b)), Encoding: api.EncodingBase64})
		}
		exec(sampled, "plain", api.Program{Command: "a && b"}, api.ExecResult{Stdout: "aGk=", Encoding: api.EncodingBase64})
	}, content))
	require.Len(t, spans, 2*cases+2, "no text spoils a batch")
	require.Equal(t, `{"command":"a && b"}`, spans["plain"].Attributes["gen_ai.tool.call.arguments"])
	require.Equal(t, `{"stdout":"hi","stderr":""}`, spans["plain"].Attributes["gen_ai.tool.call.result"])
	delete(spans, "last")
	for _, span := range spans {
		require.NotRegexp(t, "pdk_0|private", fmt.Sprint(span.Attributes))
		var shown struct {
			Command, Stdout, Stderr string
			Argv                    []string
		}
		for _, key := range []string{"gen_ai.tool.call.arguments", "gen_ai.tool.call.result"} {
			require.NoError(t, json.Unmarshal([]byte(span.Attributes[key].(string)), &shown))
		}
		require.LessOrEqual(t, max(len(shown.Command), len(shown.Stdout), len(shown.Stderr), len(strings.Join(shown.Argv, ""))), 4096)
	}
}

func TestEgressGoesToTheCommandThatRuns(t *testing.T) {
	receiver := collect(t, func() {
		ctx, s := sampled.Context(), telemetry.NewCommands("tenant", "lease")
		hooks := s.Watch(egress.Hooks{})
		connect := func(host string) { hooks.Connecting()(egress.Record{Host: host, Port: 1}) }
		connect("nobody")
		server := s.StartProcess(ctx, "server", api.Program{})
		require.Nil(t, s.StartProcess(ctx, "server", api.Program{}), "a repeat")
		first := s.Exec(ctx, "first", api.Program{}, time.Now())
		long := hooks.Connecting()
		untraced := s.Exec(context.Background(), "untraced", api.Program{}, time.Now())
		connect("nobody")
		untraced.End(nil, nil)
		first.End(nil, nil)
		connect("server")
		long(egress.Record{Host: "first", Port: 1})
		server.Exited(&api.ProcessExit{})

		flood := s.Exec(ctx, "flood", api.Program{}, time.Now())
		for range telemetry.MaxEgressSpans + 7 {
			connect("flood")
		}
		flood.End(nil, nil)
		connect("flood")
		s.Exec(ctx, "daemon", api.Program{}, time.Now()).End(nil, nil)
		connect("daemon")
		s.StartProcess(ctx, "reset", api.Program{})
		s.EndProcesses()
		connect("nobody")
	})
	commands, hosts := byID(receiver), map[string]int{}
	for _, span := range receiver.Spans("egress") {
		host := span.Attributes["server.address"].(string)
		require.Equal(t, commands[host].ID, span.Parent, host)
		hosts[host]++
	}
	require.Equal(t, map[string]int{"first": 1, "server": 1, "daemon": 1, "flood": telemetry.MaxEgressSpans}, hosts)
	require.Equal(t, 7.0, commands["flood"].Attributes["paddock.egress.omitted"])
	require.Contains(t, commands, "reset")
}

func TestOnlyAdmittedRequestsHaveSpans(t *testing.T) {
	receiver := collect(t, func() {
		serve := func(parent telemetry.Parent, route string, admit func(*http.Request, string, string) *http.Request) {
			r := httptest.NewRequest("GET", "/?signature=private", nil)
			if r.SetPathValue("id", "\xff"); parent != "" {
				r.Header.Set("Traceparent", string(parent))
			}
			telemetry.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				admit(r, route, "tenant")
				w.WriteHeader(http.StatusServiceUnavailable)
			})).ServeHTTP(httptest.NewRecorder(), r)
		}
		serve(sampled, "/stranger", func(r *http.Request, _, _ string) *http.Request { return r })
		serve("", "/probe", telemetry.Follow)
		serve(sampled, "/child", telemetry.Follow)
		serve("", "/root", telemetry.Admit)
		serve("00-garbage", "/malformed", telemetry.Admit)
	})
	parents := map[string]string{}
	for _, span := range receiver.Spans("GET") {
		parents[span.Name] = span.Parent
		require.Equal(t, "503", span.Attributes["error.type"])
		require.NotContains(t, fmt.Sprint(span), "private")
	}
	require.Equal(t, map[string]string{"GET /child": callerID, "GET /root": "", "GET /malformed": ""}, parents)
}
