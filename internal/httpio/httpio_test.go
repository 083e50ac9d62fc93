package httpio_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// decode hides the body's length, as a chunked request does.
func decode[T any](body string) error {
	return httpio.Decode(httptest.NewRecorder(), httptest.NewRequest("POST", "/", io.MultiReader(strings.NewReader(body))), new(T))
}

var (
	lease   = decode[api.LeaseRequest]
	group   = decode[api.GroupRequest]
	exec    = decode[api.ExecRequest]
	process = decode[api.ProcessRequest]
	signal  = decode[api.SignalRequest]
)

func TestGoodBodies(t *testing.T) {
	for i, err := range []error{
		lease(""),
		lease("\ufeff {\"pool\":null}\r\n"),
		lease(`{"wait_seconds":0,"ttl_seconds":0.5,"env":{"a.b":"x=y\n"},"labels":{"é":""}}`),
		lease(`{"template":"ghcr.io:443/a_b/c-d:1.0@sha256:` + strings.Repeat("0", 64) + `"}`),
		exec(`{"argv":["a",""],"stdin":"\u0000","max_output_bytes":0}`),
		exec(`{"command":" ","stdin":"//4A","encoding":"base64","id":"step-1.a"}`),
		signal(`{"signal":"int"}`),
		exec(`{"command":"a","argv":null,"env":null,"max_output_bytes":1000000.0}`),
		process(`{"\u0063ommand":"a","tty":{"rows":2.4e1,"cols":80.0}}`),
		group(`{"count":1e1,"labels":{"a":"","A":""}}`),
	} {
		require.NoError(t, err, "case %d", i)
	}
}

func TestBadBodiesAreRefusedByName(t *testing.T) {
	for _, c := range []struct {
		decode         func(string) error
		body, mentions string
	}{
		{lease, `{"ttl":1}`, `"ttl"`},
		{lease, `{} {}`, "goes on"},
		{lease, `{}}`, "goes on"},
		{lease, `{"pool":`, "ends in the middle"},
		{lease, `{pool:1}`, "not JSON"},
		{lease, `null`, "JSON object"},
		{lease, "{\"pool\":\"\xff\"}", "UTF-8"},
		{lease, `{"pool":"../x"}`, "pool"},
		{lease, `{"template":"a@"}`, "digest"},
		{lease, `{"ttl_seconds":"1"}`, "ttl_seconds: got string where a number"},
		{lease, `{"ttl_seconds":0}`, "ttl_seconds"},
		{lease, `{"ttl_seconds":1e-30}`, "ttl_seconds"},
		{lease, `{"ttl_seconds":1e300}`, "ttl_seconds"},
		{lease, `{"ttl_seconds":1e999}`, "ttl_seconds"},
		{lease, `{"wait_seconds":-1}`, "wait_seconds"},
		{lease, `{"TTL_Seconds":5}`, `unknown field "TTL_Seconds"; write it as "ttl_seconds"`},
		{lease, `{"egress":{"Allow":[]}}`, `egress: unknown field "Allow"`},
		{lease, `{"pool":null,"p\u006fol":"a"}`, `"pool" is given twice`},
		{lease, `{"egress":{"allow":[],"allow":[]}}`, `egress: "allow" is given twice`},
		{lease, `{"labels":{"a":"","a":""}}`, `labels: "a" is given twice`},
		{lease, `{"labels":{"a":null}}`, `labels["a"]: got null where a string`},
		{lease, `{"labels":{"step":3}}`, `labels["step"]: got number 3 where a string`},
		{lease, `{"egress":{"allow":[null]}}`, "egress.allow[0]: got null"},
		{exec, `{"argv":["a",null]}`, "argv[1]: got null"},
		{exec, `{"argv":["a","b",["c"]]}`, "argv[2]: got array"},
		{exec, `{"command":"a","env":{"A":null}}`, `env["A"]: got null`},
		{group, `{}`, "count is required"},
		{group, `{"count":null}`, "count is required"},
		{lease, `{"env":{"A":true}}`, `env["A"]: got true`},
		{lease, `{"env":{"A=B":""}}`, "env"},
		{lease, `{"env":{"":""}}`, "env"},
		{lease, `{"env":{"A":"\u0000"}}`, "NUL"},
		{lease, `{"labels":{"a=b":""}}`, "labels"},
		{lease, `{"egress":{"allow":null}}`, "egress: allow"},
		{exec, `{"argv":["a"],"session":"s"}`, "session"},
		{exec, `{"command":"a","session":"a/b"}`, "session"},
		{group, `{"count":1.5}`, "count: got number 1.5 where a whole number"},
		{group, `{"count":1025}`, "count"},
		{group, `{"count":1,"pool":" "}`, "pool"},
		{exec, ``, "give command"},
		{exec, `{"command":"a","argv":["a"]}`, "not both"},
		{exec, `{"argv":[""]}`, "argv[0]"},
		{exec, `{"argv":["a","\u0000"]}`, "argv holds a NUL"},
		{exec, `{"command":"a\u0000"}`, "command holds a NUL"},
		{exec, `{"command":"a","cwd":"\u0000"}`, "cwd"},
		{exec, `{"command":"a","user":"\u0000"}`, "user"},
		{exec, `{"command":"a","id":".."}`, "id"},
		{exec, `{"command":"a","id":"a/b"}`, "id"},
		{exec, `{"command":"a","encoding":"hex"}`, "encoding"},
		{exec, `{"command":"a","encoding":"base64","stdin":"?"}`, "stdin"},
		{exec, `{"command":"a","timeout_seconds":0}`, "timeout_seconds"},
		{exec, `{"command":"a","max_output_bytes":-1}`, "max_output_bytes"},
		{process, `{"command":"a","tty":{}}`, "tty"},
		{process, `{"command":"a","tty":{"rows":70000}}`, "tty.rows"},
		{signal, `{"signal":"0"}`, "signal"},
	} {
		err := c.decode(c.body)
		require.Equal(t, api.CodeInvalid, api.CodeOf(err), c.body)
		require.ErrorContains(t, err, c.mentions, c.body)
	}
	require.EqualError(t, exec(`{"command":["a"]}`), "command: got array where a string belongs")
}

func TestSizeLimits(t *testing.T) {
	for field, size := range map[string]int{"stdin": api.MaxRequestBytes, "command": api.MaxCommandBytes + 1} {
		require.Equal(t, api.CodeTooLarge, api.CodeOf(exec(`{"`+field+`":"`+strings.Repeat("x", size)+`"}`)), field)
	}
}

func TestDamagedBodiesAreTheCallersFault(t *testing.T) {
	const good = `{"argv":["a","b"],"env":{"A":"\u00e9"},"timeout_seconds":1.5e1,"encoding":"base64","stdin":"YQ=="}`
	r := rand.New(rand.NewPCG(1, 1))
	for range 5000 {
		body := []byte(good)
		for range 1 + r.IntN(3) {
			body[r.IntN(len(body))] = good[r.IntN(len(good))]
		}
		if err := exec(string(body)); err != nil {
			require.Equal(t, api.CodeInvalid, api.CodeOf(err), string(body))
		}
	}
}

func TestSignalsHaveLinuxNumbers(t *testing.T) {
	for name, want := range map[string]int{"SIGINT": 2, "KILL": 9, "sigusr1": 10, "CONT": 18, "WINCH": 28, "SYS": 31, "64": 64} {
		got, err := api.ParseSignal(name)
		require.NoError(t, err)
		require.Equal(t, want, got, name)
	}
}

func TestAnUnknownErrorIsThePlatformsFault(t *testing.T) {
	w := httptest.NewRecorder()
	httpio.Fail(w, errors.New("boom"))
	require.Equal(t, 503, w.Code)
	require.NotEmpty(t, w.Header().Get("Retry-After"))
	require.JSONEq(t, `{"error":{"code":"unavailable","message":"boom","retryable":true,"fault":"platform"}}`, w.Body.String())
}
