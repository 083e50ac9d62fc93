package envd_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// These tests script the native API, for what a real cluster cannot be made to do on cue.
// Those in e2e/clients use the real SDKs on a real one.

type routes map[string]http.HandlerFunc

func sandboxOf(t *testing.T, native routes) envd.Sandbox {
	mux := http.NewServeMux()
	if native["GET L"] == nil {
		native["GET L"] = reply(api.Lease{State: api.StateRunning})
	}
	for route, serve := range native {
		mux.Handle(strings.Replace(route, " L", " /v1/leases/x", 1), serve)
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	client, err := api.NewClient(api.Config{Addr: server.URL, RetryFor: -1})
	require.NoError(t, err)
	return envd.Sandbox{API: client, Lease: "x"}
}

func reply(body any) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err, ok := body.(error); ok {
			httpio.Fail(w, err)
		} else {
			httpio.Reply(w, http.StatusOK, body)
		}
	}
}

func frame(flags byte, message string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(message)))) + message
}

const (
	start     = "/process.Process/Start"
	stat      = "/filesystem.Filesystem/Stat"
	streaming = "application/connect+json"
)

var startTrue = frame(0, `{"process":{"cmd":"true"}}`)

func post(s envd.Sandbox, path, mediaType string, body io.Reader, headers ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(http.MethodPost, path, body), httptest.NewRecorder()
	r.Header.Set("Content-Type", mediaType)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	s.ServeHTTP(w, r)
	return w
}

func TestOutputGoesOnAfterAnOutageAndNeverHasAHole(t *testing.T) {
	for resumeAt, want := range map[int64]string{
		2: frame(0, `{"event":{"data":{"stdout":"Y2Q="}}}`) +
			frame(0, `{"event":{"end":{"exitCode":0,"exited":true,"status":"exit status 0"}}}`) + frame(2, `{}`),
		5: frame(2, `{"error":{"code":"data_loss","message":"3 bytes of the process's stdout were dropped before this stream could take them"}}`),
	} {
		var calls atomic.Int32
		s := sandboxOf(t, routes{
			"POST L/processes": reply(api.Process{ID: "p", PID: 7}),
			"GET L/processes/p/output": func(w http.ResponseWriter, r *http.Request) {
				switch events := json.NewEncoder(w); {
				case calls.Add(1) == 1:
					events.Encode(api.OutputEvent{Stream: "stdout", Data: []byte("ab")})
				case calls.Load() == 2:
					reply(api.Errorf(api.CodeUnavailable, "restarting"))(w, r)
				case r.URL.Query().Get("stdout") == "2":
					events.Encode(api.OutputEvent{Stream: "stdout", Offset: resumeAt, Data: []byte("cd")})
					events.Encode(api.OutputEvent{Exit: &api.ProcessExit{}})
				}
			},
		})
		begin := frame(0, `{"event":{"start":{"pid":7}}}`) + frame(0, `{"event":{"data":{"stdout":"YWI="}}}`)
		require.Equal(t, begin+want, post(s, start, streaming, strings.NewReader(startTrue)).Body.String())
	}
}

func TestACommandThatMetAPlatformFaultHasNoExitCode(t *testing.T) {
	cut := []string{api.DisturbedConnectionCut}
	lost := api.Lease{State: api.StateEnded, Reason: api.ReasonNodeLost, Fault: api.FaultPlatform}.Err()
	for name, c := range map[string]struct {
		output any
		marks  []string
	}{
		"while it ran":       {output: api.OutputEvent{Exit: &api.ProcessExit{Disturbed: cut}}},
		"and it timed out":   {output: api.OutputEvent{Exit: &api.ProcessExit{Disturbed: cut, TimedOut: true}}},
		"just as it started": {output: api.OutputEvent{Exit: &api.ProcessExit{}}, marks: cut},
		"and lost its node":  {output: lost},
	} {
		var started atomic.Bool
		s := sandboxOf(t, routes{
			"GET L": func(w http.ResponseWriter, r *http.Request) {
				lease := api.Lease{State: api.StateRunning}
				if started.Load() {
					lease.Disturbed = c.marks
				}
				reply(lease)(w, r)
			},
			"GET L/processes": reply(api.ProcessList{}),
			"POST L/processes": func(w http.ResponseWriter, r *http.Request) {
				started.Store(true)
				reply(api.Process{ID: "p", PID: 7})(w, r)
			},
			"GET L/processes/p/output": reply(c.output),
		})
		var got string
		require.NotPanics(t, func() {
			got = post(s, start, streaming, strings.NewReader(startTrue), "Connect-Timeout-Ms", "1000").Body.String()
		}, name)
		require.Contains(t, got, "fault of the platform", name)
		require.NotContains(t, got, "exitCode", name)
	}
}

func TestSilenceBringsAKeepalive(t *testing.T) {
	server := httptest.NewServer(sandboxOf(t, routes{
		"POST L/processes":         reply(api.Process{ID: "p", PID: 7}),
		"GET L/processes/p/output": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	}))
	defer server.Close()
	r, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL+start, strings.NewReader(startTrue))
	r.Header = http.Header{"Content-Type": {streaming}, "Keepalive-Ping-Interval": {"1"}}
	resp, err := server.Client().Do(r)
	require.NoError(t, err)
	defer resp.Body.Close()
	want := frame(0, `{"event":{"start":{"pid":7}}}`) + frame(0, `{"event":{"keepalive":{}}}`)
	got, err := io.ReadAll(io.LimitReader(resp.Body, int64(len(want))))
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func TestNoFaultPassesForAMissingFile(t *testing.T) {
	missing := api.Errorf(api.CodeNotFound, "missing")
	for _, c := range []struct {
		stat, lease any
		status      int
		says        string
	}{
		{missing, api.Lease{State: api.StateRunning}, 404, `"not_found"`},
		{missing, missing, 502, "was not found"},
		{missing, api.Errorf(api.CodeUnavailable, "no node"), 503, "no node"},
		{api.Lease{ID: "x", State: api.StateFailed, Reason: api.ReasonOOM}.Err(), nil, 502, "was not found: the sandbox of lease x failed (oom)"},
		{api.Lease{ID: "x", State: api.StatePaused}.Err(), nil, 502, "was not found: it is paused"},
		{api.Lease{ID: "x", State: api.StatePaused, RolledBack: &api.Rollback{}}.Err(), nil, 502, "rolled back"},
		{&api.Error{Code: api.CodeTooLarge, Fault: api.FaultGuest, Message: "full"}, nil, 507, "full"},
	} {
		w := post(sandboxOf(t, routes{"GET L/stat": reply(c.stat), "GET L": reply(c.lease)}), stat, "application/json", strings.NewReader(`{"path":"/f"}`))
		require.Equal(t, c.status, w.Code, c.says)
		require.Contains(t, w.Body.String(), c.says)
	}
}

func TestBadRequestsNameTheirCause(t *testing.T) {
	s := sandboxOf(t, routes{"GET L/account": reply(api.Account{}), "PUT L/files": func(_ http.ResponseWriter, r *http.Request) { io.Copy(io.Discard, r.Body) }})
	const form, part = "multipart/form-data; boundary=b", "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"/f\"\r\n\r\nx\r\n"
	for says, c := range map[string]struct {
		path, mediaType, body string
		headers               []string
	}{
		"does not support POST":   {"/process.Process/Teleport", "application/json", "{}", nil},
		"/files/compose":          {"/files/compose", "application/json", "{}", nil},
		"as application/json":     {stat, "application/proto", "", nil},
		"malformed: json":         {stat, "application/json", `{"path":1}`, nil},
		"gzip or plain":           {stat, "application/json", "{}", []string{"Content-Encoding", "br"}},
		"has no message":          {start, streaming, "", nil},
		"over the limit":          {start, streaming, "\x00\xff\xff\xff\xff", nil},
		"middle of a message":     {start, streaming, startTrue[:9], nil},
		"goes on after":           {start, streaming, startTrue + startTrue, nil},
		"the flags 0x2":           {start, streaming, frame(2, "{}"), nil},
		"Connect-Timeout-Ms must": {start, streaming, startTrue, []string{"Connect-Timeout-Ms", "-1"}},
		"must be start":           {"/process.Process/StreamInput", streaming, frame(0, `{"keepalive":{}}`), nil},
		"SIGNAL_SIGKILL or":       {"/process.Process/SendSignal", "application/json", `{"signal":{}}`, nil},
		"no watcher":              {"/filesystem.Filesystem/GetWatcherEvents", "application/json", `{"watcherId":"?"}`, nil},
		"an upload must be":       {"/files?path=/f", "text/plain", "", nil},
		"has no path":             {"/files", "application/octet-stream", "", nil},
		"not in gzip":             {"/files?path=/f", "application/octet-stream", "text", []string{"Content-Encoding", "gzip"}},
		"printable ASCII":         {"/files?path=/f", "application/octet-stream", "", []string{"X-Metadata-A", "é"}},
		"no part named":           {"/files", form, "--b--\r\n", nil},
		"takes one file":          {"/files?path=/f", form, part + part + "--b--\r\n", nil},
		"unexpected EOF":          {"/files", form, part, nil},
		"form is malformed":       {"/files", form, part + "--b\r\nCont", nil},
	} {
		require.Contains(t, post(s, c.path, c.mediaType, strings.NewReader(c.body), c.headers...).Body.String(), says)
	}
}

func TestInputArrivesWholeHoweverItIsFramed(t *testing.T) {
	var got bytes.Buffer
	s := sandboxOf(t, routes{
		"GET L/processes":          reply(api.ProcessList{Processes: []api.Process{{ID: "p", PID: 7}, {ID: "old", PID: 7, Exit: &api.ProcessExit{}}}}),
		"POST L/processes/p/stdin": func(_ http.ResponseWriter, r *http.Request) { got.ReadFrom(r.Body) },
	})
	rapid.Check(t, func(t *rapid.T) {
		got.Reset()
		pieces := rapid.SliceOfN(rapid.SliceOf(rapid.Byte()), 0, 4).Draw(t, "pieces")
		body := frame(0, `{"start":{"process":{"pid":7}}}`)
		for _, piece := range pieces {
			encoded, _ := json.Marshal(piece)
			body += frame(0, `{"keepalive":{}}`) + frame(0, `{"data":{"input":{"stdin":`+string(encoded)+`}}}`)
		}
		w := post(s, "/process.Process/StreamInput", streaming, iotest.OneByteReader(strings.NewReader(body)))
		require.Equal(t, frame(0, "{}")+frame(2, "{}"), w.Body.String())
		require.Equal(t, string(bytes.Join(pieces, nil)), got.String())
	})
}

func TestRangesAgreeWithNetHTTP(t *testing.T) {
	const content = "0123456789"
	s := sandboxOf(t, routes{
		"GET L/stat":  reply(api.FileInfo{Size: int64(len(content))}),
		"GET L/files": func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, content) },
	})
	bound := rapid.Map(rapid.IntRange(1, 12), strconv.Itoa)
	rapid.Check(t, func(t *rapid.T) {
		form := rapid.SampledFrom([]string{"bytes=%[1]s-", "bytes=-%[1]s", "bytes=0-%[1]s", "bytes=%[1]s-%[1]s", "bytes=%[1]s-9223372036854775807"}).Draw(t, "form")
		r := httptest.NewRequest(http.MethodGet, "/files?path=/f", nil)
		r.Header.Set("Range", fmt.Sprintf(form, bound.Draw(t, "bound")))
		got, want := httptest.NewRecorder(), httptest.NewRecorder()
		s.ServeHTTP(got, r)
		http.ServeContent(want, r, "", time.Time{}, strings.NewReader(content))
		require.Equal(t, []any{want.Code, want.Header().Get("Content-Range")}, []any{got.Code, got.Header().Get("Content-Range")})
		if want.Code == http.StatusPartialContent {
			require.Equal(t, want.Body.String(), got.Body.String())
		}
	})
}

func TestACutDownloadIsNoFile(t *testing.T) {
	server := httptest.NewServer(sandboxOf(t, routes{"GET L/files": func(w http.ResponseWriter, _ *http.Request) {
		w.Write(make([]byte, 1<<20))
		panic(http.ErrAbortHandler)
	}}))
	defer server.Close()
	resp, err := server.Client().Get(server.URL + "/files?path=/f")
	if err == nil {
		defer resp.Body.Close()
		_, err = io.ReadAll(resp.Body)
	}
	require.Error(t, err)
}

func TestUnaryCallActsAsItsUserAndTakesGzip(t *testing.T) {
	s := sandboxOf(t, routes{
		"GET L/account": func(w http.ResponseWriter, r *http.Request) {
			reply(api.Account{Home: "/home/" + r.URL.Query().Get("user")})(w, r)
		},
		"GET L/stat": func(w http.ResponseWriter, r *http.Request) {
			reply(api.FileInfo{Path: r.URL.Query().Get("path"), Type: api.FileRegular, Size: 3, Mode: 0o640})(w, r)
		},
	})
	s.User = "fallback"
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	zipper.Write([]byte(`{"path":"~/f","addedByANewerSDK":1}`))
	zipper.Close()
	for name, authorization := range map[string]string{"fallback": "", "ann": "Basic YW5uOg=="} {
		w := post(s, stat, "application/json", bytes.NewReader(zipped.Bytes()),
			"Content-Encoding", "gzip", "Accept-Encoding", "gzip", "Authorization", authorization)
		require.Equal(t, "application/json", w.Header().Get("Content-Type"))
		require.JSONEq(t, `{"entry":{"name":"f","type":"FILE_TYPE_FILE","path":"/home/`+name+`/f","size":"3","mode":416,
			"permissions":"-rw-r-----","owner":"","group":"","modifiedTime":"0001-01-01T00:00:00Z"}}`, w.Body.String())
	}
}

func TestStreamThatCannotBeginIsA502OnlyForASandboxThatIsGone(t *testing.T) {
	w := post(sandboxOf(t, routes{"POST L/processes": reply(api.Errorf(api.CodeForbidden, "no"))}), start, streaming, strings.NewReader(startTrue))
	require.Equal(t, http.StatusOK, w.Code)
	require.Equal(t, streaming, w.Header().Get("Content-Type"))
	require.Equal(t, frame(2, `{"error":{"code":"permission_denied","message":"no"}}`), w.Body.String())

	w = post(sandboxOf(t, routes{"GET L": reply(api.Errorf(api.CodeNotFound, "no"))}), start, streaming, strings.NewReader(startTrue))
	require.Equal(t, http.StatusBadGateway, w.Code)
	require.JSONEq(t, `{"code":502,"message":"The sandbox was not found"}`, w.Body.String())
}

func TestKillBreaksAnOpenStream(t *testing.T) {
	s := sandboxOf(t, routes{
		"POST L/processes":         reply(api.Process{ID: "p", PID: 7}),
		"GET L/processes/p/output": reply(api.Lease{State: api.StateEnded, Reason: api.ReasonReleased}.Err()),
	})
	require.PanicsWithValue(t, http.ErrAbortHandler, func() { post(s, start, streaming, strings.NewReader(startTrue)) })
}

func TestTimeoutOfAStartLimitsTheProcessAndNotTheStream(t *testing.T) {
	var started api.ProcessRequest
	s := sandboxOf(t, routes{
		"POST L/processes": func(w http.ResponseWriter, r *http.Request) {
			json.NewDecoder(r.Body).Decode(&started)
			reply(api.Process{ID: "p", PID: 7})(w, r)
		},
		"GET L/processes/p/output": func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(10 * time.Millisecond) // past the timeout
			reply(api.OutputEvent{Exit: &api.ProcessExit{TimedOut: true}})(w, r)
		},
	})
	w := post(s, start, streaming, strings.NewReader(startTrue), "Connect-Timeout-Ms", "2")
	require.Equal(t, frame(0, `{"event":{"start":{"pid":7}}}`)+
		frame(2, `{"error":{"code":"deadline_exceeded","message":"the command was killed at its timeout of 0.002 s"}}`), w.Body.String())
	require.Equal(t, new(0.002), started.TimeoutSeconds)
}

func TestPausedSandboxIsResumedUnlessTheCallCannotBeRepeated(t *testing.T) {
	paused := api.Lease{ID: "x", State: api.StatePaused}.Err()
	var resumes atomic.Int32
	s := sandboxOf(t, routes{
		"GET L/processes": func(w http.ResponseWriter, r *http.Request) {
			if resumes.Load() == 0 {
				reply(paused)(w, r)
			} else {
				reply(api.ProcessList{Processes: []api.Process{{ID: "p", PID: 7, Argv: []string{"cat"}}}})(w, r)
			}
		},
		"POST L/processes/p/stdin": reply(paused),
	})
	s.Resume = func(context.Context) (bool, error) { return resumes.Add(1) > 0, nil }
	w := post(s, "/process.Process/List", "application/json", strings.NewReader("{}"))
	require.JSONEq(t, `{"processes":[{"config":{"cmd":"cat"},"pid":7}]}`, w.Body.String())

	w = post(s, "/process.Process/SendInput", "application/json", strings.NewReader(`{"process":{"pid":7},"input":{"stdin":"eA=="}}`))
	require.Equal(t, http.StatusBadGateway, w.Code)
	require.EqualValues(t, 1, resumes.Load())
}

func TestLargeMessageIsNoRateLimit(t *testing.T) {
	w := post(sandboxOf(t, routes{}), start, streaming, strings.NewReader("\x00\xff\xff\xff\xff"))
	require.Contains(t, w.Body.String(), `"code":"invalid_argument"`)
}
