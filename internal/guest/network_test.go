package guest_test

import (
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// The tests of package egress run the network under gVisor. This one plays the agent itself.
func TestMalformedEgressCallsEndTheClient(t *testing.T) {
	for name, c := range map[string]struct {
		op   wire.Op
		args string
	}{
		"an unknown op":      {guest.OpRun, `{}`},
		"not JSON":           {wire.OpLookup, `{`},
		"a port past 65535":  {wire.OpConnect, `{"host": "a.test", "port": 65536}`},
		"a name of 1 MiB":    {wire.OpLookup, `{"host": "` + strings.Repeat("a", 1<<20) + `"}`},
		"an op that is long": {wire.Op(strings.Repeat("a", 1000)), `{}`},
	} {
		t.Run(name, func(t *testing.T) {
			hostEnd, guestEnd := net.Pipe()
			sessions := make(chan *channel.Session, 1)
			go channel.Serve(guestEnd, channel.Config{Version: uint32(guest.Version)}, func(s *channel.Session) { sessions <- s })
			client, err := guest.Connect(t.Context(), hostEnd)
			require.NoError(t, err)
			defer client.Close()

			stream, err := (<-sessions).Open(t.Context())
			require.NoError(t, err)
			defer stream.Close()
			conn := wire.NewConn(stream)
			conn.Put(wire.TypeOp, []byte(c.op))
			conn.Put(wire.TypeValue, []byte(c.args))
			conn.Flush()
			<-client.Done()
			require.ErrorIs(t, client.Err(), guest.ErrProtocol)
		})
	}
}
