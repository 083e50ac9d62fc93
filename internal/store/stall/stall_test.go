package stall_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/store/stall"
)

func TestSilenceBreaksATransfer(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/body" {
			io.WriteString(w, "start")
			w.(http.Flusher).Flush()
		}
		<-r.Context().Done()
	}))
	defer server.Close()
	transport := &http.Transport{}
	stall.Guard(transport, 200*time.Millisecond)
	for _, path := range []string{"/header", "/body"} {
		response, err := (&http.Client{Transport: transport}).Get(server.URL + path)
		if err == nil {
			_, err = io.ReadAll(response.Body)
			response.Body.Close()
		}
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	}
}
