package source_test

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image/source"
)

// recorder stands in for the network, on which it finds no TLS and an empty registry.
type recorder struct{ plain atomic.Int32 }

func (r *recorder) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme == "https" {
		return nil, http.ErrSchemeMismatch
	}
	r.plain.Add(1)
	status := http.StatusNotFound
	if req.URL.Path == "/v2/" {
		status = http.StatusOK
	}
	return &http.Response{StatusCode: status, Body: http.NoBody, Request: req}, nil
}

func TestPlainHTTPNeedsTheOperatorsWord(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("DOCKER_CONFIG", "")
	registries, err := source.NewRegistries(source.RegistryConfig{Insecure: []string{"registry.test"}})
	require.NoError(t, err)
	network := &recorder{}
	registries.SetTransport(network)

	_, err = registries.Open(t.Context(), "10.0.0.1:5000/app")
	require.ErrorContains(t, err, "list the registry as insecure")
	require.Zero(t, network.plain.Load())
	_, err = registries.Open(t.Context(), "registry.test/app")
	require.ErrorIs(t, err, source.ErrNotFound)
}
