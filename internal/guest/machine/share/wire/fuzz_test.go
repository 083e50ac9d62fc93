package wire_test

import (
	"bytes"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

// FuzzRequests has the host read only requests that are within bounds, and that read back the same.
func FuzzRequests(f *testing.F) {
	var sound bytes.Buffer
	guest := wire.Codec{Stream: &sound}
	require.NoError(f, guest.WriteRequest(&wire.Request{Args: wire.Args{Op: wire.Write, Again: true, Offset: 7}, Path: "a/b", Data: []byte("text")}))
	require.NoError(f, guest.WriteRequest(&wire.Request{Args: wire.Args{Op: wire.Stat}, Path: "."}))
	f.Add(sound.Bytes())
	f.Add(bytes.Repeat([]byte{0xff}, 200))
	f.Fuzz(func(t *testing.T, sent []byte) {
		host, loop := wire.Codec{Stream: bytes.NewBuffer(sent)}, wire.Codec{Stream: new(bytes.Buffer)}
		for {
			request, err := host.ReadRequest()
			if err != nil {
				require.True(t, errors.Is(err, channel.ErrProtocol) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF), err)
				return
			}
			require.LessOrEqual(t, len(request.Path), wire.MaxPath)
			require.LessOrEqual(t, len(request.Data), wire.MaxData)
			require.NoError(t, loop.WriteRequest(&request))
			again, err := loop.ReadRequest()
			require.NoError(t, err)
			require.Equal(t, request, again)
		}
	})
}
