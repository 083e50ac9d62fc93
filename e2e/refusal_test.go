package e2e_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

// Python's urllib is such a client.
func TestANodesRefusalReachesAClientThatWritesBeforeItReads(t *testing.T) {
	c := shared(t)
	s, released := c.lease(t, api.LeaseRequest{}), c.lease(t, api.LeaseRequest{})
	require.NoError(t, c.API.Release(t.Context(), released.ID))
	s.sh(t, "for s in 1G 32M 4M; do while fallocate -l $s /f$((n += 1)); do :; done; done 2>/dev/null; true")
	body := make([]byte, 64<<20)
	for path, want := range map[string]api.Error{
		released.ID + "/files?path=/f": {Code: api.CodeLeaseEnded},
		s.ID + "/files?path=/etc":      {Code: api.CodeInvalid},
		s.ID + "/files?path=/f":        {Code: api.CodeTooLarge, Fault: api.FaultGuest},
	} {
		for range 5 { // a reset connection would lose the reply only now and then
			request, err := http.NewRequest(http.MethodPut, c.Addr+"/v1/leases/"+path, bytes.NewReader(body))
			require.NoError(t, err)
			request.Header.Set("Authorization", "Bearer "+c.Token)
			conn, err := net.Dial("tcp", request.Host)
			require.NoError(t, err)
			defer conn.Close()
			require.NoError(t, request.Write(conn), path)
			response, err := http.ReadResponse(bufio.NewReader(conn), request)
			require.NoError(t, err, path)
			defer response.Body.Close()
			var got api.ErrorBody
			require.NoError(t, json.NewDecoder(response.Body).Decode(&got))
			require.Equal(t, want, api.Error{Code: got.Error.Code, Fault: got.Error.Fault}, got.Error.Message)
		}
	}
}
