package e2e_test

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/telemetry/otlptest"
)

// trace is one that a trainer began.
type trace struct {
	receiver   *otlptest.Receiver
	id, header string
	ctx        context.Context
}

const trainerSpan = "00f067aa0ba902b7"

func newTrace(receiver *otlptest.Receiver) trace {
	var id [16]byte
	rand.Read(id[:])
	header := fmt.Sprintf("00-%x-%s-01", id, trainerSpan)
	return trace{receiver: receiver, id: fmt.Sprintf("%x", id), header: header, ctx: telemetry.Parent(header).Context()}
}

// await returns a span that descends from the trainer's by these names, each of which begins with its service's.
func (tr trace) await(t *testing.T, names ...string) (found otlptest.Span) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		spans := slices.DeleteFunc(tr.receiver.Spans(""), func(s otlptest.Span) bool { return s.Trace != tr.id })
		level := []otlptest.Span{{ID: trainerSpan}}
		for _, name := range names {
			parents := level
			level = slices.DeleteFunc(slices.Clone(spans), func(s otlptest.Span) bool {
				return fmt.Sprint(s.Resource["service.name"], " ", s.Name) != "paddock-"+name ||
					!slices.ContainsFunc(parents, func(p otlptest.Span) bool { return p.ID == s.Parent })
			})
			require.NotEmpty(t, level, "no %s among %+v", name, spans)
		}
		found = level[0]
	})
	return found
}

// call returns the body of the reply to a request within the trace. headers are names and values in turn.
func (tr trace) call(t *testing.T, method, url, body string, headers ...string) string {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	require.NoError(t, err)
	for pair := range slices.Chunk(append(headers, "Traceparent", tr.header, "Tracestate", "trainer=1"), 2) {
		request.Header.Set(pair[0], pair[1])
	}
	reply, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	return string(text)
}

var (
	toExec    = []string{"allocator POST /v1/leases/{id}/exec", "driver POST /v1/leases/{id}/exec", "driver execute_tool exec"}
	toProcess = []string{"allocator POST /v1/leases/{id}/processes", "driver POST /v1/leases/{id}/processes", "driver execute_tool process"}
)

const headerServer = `
import http.server, socketserver
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(self.headers).encode())
socketserver.TCPServer(("127.0.0.1", 8000), Echo).serve_forever()`

func TestTraces(t *testing.T) {
	t.Parallel()
	receiver, err := otlptest.Start(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, receiver.Stop()) })
	c, u := private(t, devcluster.Config{Slots: 1, Spares: -1, Env: []string{
		"OTEL_EXPORTER_OTLP_ENDPOINT=" + receiver.HTTP, "OTEL_BSP_SCHEDULE_DELAY=20", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true",
	}}), newUpstream(t)
	const path = "secret/data/default/testtraces/api"
	secret := c.newSecret(t, path)
	c.runTask(t, "service", carelessTask+fmt.Sprintf("config {\npool = \"traced\"\n%s}", u.blocks([3]string{"API_TOKEN", path, "token"})))

	stranger := newTrace(receiver)
	require.Contains(t, stranger.call(t, "GET", c.Addr+"/v1/leases", ""), "unauthorized")
	require.Contains(t, stranger.call(t, "POST", c.Addr+"/run_code", "{}"), "unauthorized")

	t.Run("the CLI", func(t *testing.T) {
		tr := newTrace(receiver)
		cmd := c.command(t, "paddock", "run", "--", "true")
		cmd.Env = append(cmd.Env, "TRACEPARENT="+tr.header)
		require.Equal(t, output{}, finish(t, cmd))
		tr.await(t, "allocator POST /v1/leases", "driver POST /node/v1/holds")
		tr.await(t, toProcess...)
	})
	t.Run("run_code", func(t *testing.T) {
		tr := newTrace(receiver)
		reply := tr.call(t, "POST", c.Addr+"/run_code", `{"language": "bash", "code": "true"}`, "Authorization", "Bearer "+c.Token)
		require.Contains(t, reply, "Success")
		tr.await(t, append([]string{"allocator POST /run_code"}, toExec...)...)
	})
	t.Run("E2B", func(t *testing.T) {
		tr := newTrace(receiver)
		var made struct{ SandboxID, EnvdAccessToken string }
		reply := tr.call(t, "POST", c.Addr+"/sandboxes", `{"templateID": "base", "timeout": 600, "secure": true}`, "X-API-Key", c.Token)
		require.NoError(t, json.Unmarshal([]byte(reply), &made))
		require.NotEmpty(t, made.SandboxID, reply)
		defer c.API.Release(t.Context(), made.SandboxID)
		tr.await(t, "allocator POST /sandboxes", "allocator POST /v1/leases")

		const start = `{"process": {"cmd": "echo", "args": ["hi"]}}`
		inside := []string{"E2b-Sandbox-Id", made.SandboxID, "X-Access-Token", made.EnvdAccessToken}
		tr.call(t, "POST", c.Addr+"/process.Process/Start", string(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(start))))+start,
			append(inside, "Content-Type", "application/connect+json")...)
		span := tr.await(t, append([]string{"allocator POST /process.Process/Start"}, toProcess...)...)
		require.Subset(t, span.Attributes, map[string]any{"process.exit.code": 0.0, "gen_ai.tool.call.result": `{"stdout":"hi\n","stderr":""}`})
		require.NotContains(t, fmt.Sprint(receiver.Spans("")), made.EnvdAccessToken)

		_, err := c.API.StartProcess(t.Context(), made.SandboxID, api.ProcessRequest{Program: api.Program{Argv: []string{"python3", "-c", headerServer}}})
		require.NoError(t, err)
		sandbox{Lease: api.Lease{ID: made.SandboxID}, API: c.API}.sh(t, "until curl -s localhost:8000; do sleep 0.05; done")
		for _, seen := range []string{
			stranger.call(t, "GET", c.Addr+"/", "", "E2b-Sandbox-Id", made.SandboxID, "E2b-Sandbox-Port", "8000"),
			tr.call(t, "GET", c.Addr+"/v1/leases/"+made.SandboxID+"/ports/8000/", "", "Authorization", "Bearer "+c.Token),
		} {
			require.Contains(t, seen, "User-Agent")
			require.NotContains(t, seen, "Trace")
		}
	})

	eventually(t, func(t *assert.CollectT) { require.Equal(t, 1, c.pool(t, "traced").Slots) })
	s := c.lease(t, api.LeaseRequest{Pool: "traced"})
	t.Run("a command and its egress", func(t *testing.T) {
		tr := newTrace(receiver)
		req := script(fmt.Sprintf(`env; curl -sS -H "Authorization: Bearer $API_TOKEN" -H 'traceparent: %s' "https://%s/?key=$((6*7))x"; getent hosts no.test`, stranger.header, u.API))
		req.ID = "call_1"
		result, err := c.API.Exec(tr.ctx, s.ID, req)
		require.NoError(t, err)
		require.NotRegexp(t, "OTEL_|(?i)traceparent|"+tr.id, result.Stdout)
		require.Equal(t, []string{"Bearer " + secret}, u.take())

		require.Subset(t, tr.await(t, toExec[0]).Attributes, map[string]any{"http.response.status_code": 200.0, "paddock.lease.id": s.ID})
		require.Subset(t, tr.await(t, toExec...).Attributes, map[string]any{"gen_ai.tool.call.id": "call_1", "process.exit.code": 2.0})
		for name, want := range map[string]map[string]any{
			"connect": {"server.address": "api.test", "paddock.egress.verdict": "allowed"},
			"GET":     {"server.address": "api.test", "http.response.status_code": 200.0},
			"lookup":  {"server.address": "no.test", "error.type": "refused"},
		} {
			require.Subset(t, tr.await(t, append(toExec, "driver egress "+name)...).Attributes, want)
		}
		records, _ := c.trajectory(t, s.ID)
		require.Equal(t, []any{api.KindCommand, tr.id}, []any{records[1].Kind, records[1].TraceID})
	})
	t.Run("a process that a reset ends", func(t *testing.T) {
		tr := newTrace(receiver)
		_, err := c.API.StartProcess(tr.ctx, s.ID, api.ProcessRequest{Program: api.Program{Command: "curl https://" + u.Other + "; sleep 1000"}})
		require.NoError(t, err)
		s.awaitRecord(t, u.Other+" ")
		s.reset(t)
		require.NotContains(t, tr.await(t, toProcess...).Attributes, "process.exit.code")
		tr.await(t, append(toProcess, "driver egress connect")...)
	})
	t.Run("a command that outlives its driver", func(t *testing.T) {
		tr, done := newTrace(receiver), make(chan struct{})
		req := script("touch /began; until [ -e /go ]; do sleep 0.05; done; exit 7")
		req.ID = "long"
		go func() { c.API.Exec(tr.ctx, s.ID, req); close(done) }()
		s.sh(t, "until [ -e /began ]; do sleep 0.05; done")
		pid, err := c.Nodes[0].PluginPID()
		require.NoError(t, err)
		plugin, _ := os.FindProcess(pid)
		require.NoError(t, plugin.Kill())
		s.sh(t, "touch /go")
		<-done
		eventually(t, func(t *assert.CollectT) {
			require.True(t, slices.ContainsFunc(receiver.Spans("execute_tool exec"), func(s otlptest.Span) bool {
				return s.Trace == tr.id && s.Attributes["process.exit.code"] == 7.0
			}))
		})
	})

	for _, span := range receiver.Spans("") {
		require.NotEqual(t, stranger.id, span.Trace, "neither a stranger nor a guest chooses a parent: %+v", span)
		require.NotRegexp(t, secret+"|"+c.Token[4:]+"|key=42x", fmt.Sprint(span))
	}
}
