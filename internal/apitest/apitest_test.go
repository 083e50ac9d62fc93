package apitest_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/apitest"
)

type report struct{ strings.Builder }

func (r *report) Errorf(format string, args ...any) { fmt.Fprintf(r, format, args...) }

func TestTransportReportsWhatTheDocumentForbids(t *testing.T) {
	const process = `{"id":"p","pid":1,"argv":["a"],"exit":null}`
	for _, c := range []struct {
		path, request string
		status        int
		reply, want   string
	}{
		{"/v1/leases/a/processes", `{"argv":["a"]}`, 201, process, ""},
		{"/v1/leases/a/processes", `{"bad":1}`, 400, `{"error":{"code":"invalid","message":"","retryable":false}}`, ""},
		{"/v1/leases/a/processes", `{"bad":1}`, 201, process, "bad"},
		{"/v1/leases/a/processes", `{}`, 200, process, "no such status"},
		{"/v1/leases/a/processes", `{}`, 201, `{"id":"p","pid":1,"argv":null,"exit":null}`, "argv"},
		{"/v1/leases/a/processes", `{}`, 503, `{"error":{"code":"unavailable","message":"","retryable":true}}`, "Retry-After"},
		{"/v1/other", `{}`, 200, `{}`, "no such operation"},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(c.status)
			fmt.Fprint(w, c.reply)
		}))
		var got report
		client := http.Client{Transport: apitest.Transport(&got, server.Client().Transport)}
		_, err := client.Post(server.URL+c.path, "application/json", strings.NewReader(c.request))
		server.Close()
		require.NoError(t, err)
		require.Equal(t, c.want == "", got.Len() == 0, got.String())
		require.Contains(t, got.String(), c.want)
	}
}
