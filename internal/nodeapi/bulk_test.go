package nodeapi

import (
	"crypto/tls"
	"io"
	"math/rand/v2"
	"net"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestBatchesKeepTheStream(t *testing.T) {
	certified := httptest.NewTLSServer(nil)
	defer certified.Close()
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	listener := NewListener(tcp, certified.TLS)
	defer listener.Close()
	sizes := rapid.OneOf(rapid.IntRange(1, 100), rapid.IntRange(recordBytes-2, recordBytes+2), rapid.IntRange(batchBytes-2, 2*batchBytes))
	content := make([]byte, 16*batchBytes)
	rand.NewChaCha8([32]byte{}).Read(content)

	rapid.Check(t, func(t *rapid.T) {
		writes, room := rapid.SliceOfN(sizes, 1, 6).Draw(t, "writes"), sizes.Draw(t, "room")
		go func() {
			if conn, err := listener.Accept(); err == nil {
				io.CopyBuffer(conn, conn, make([]byte, max(room, 1000)))
				conn.Close()
			}
		}()
		conn, err := dial(t.Context(), tcp.Addr().String(), &tls.Config{InsecureSkipVerify: true})
		require.NoError(t, err)
		defer conn.Close()
		// Each write must come back before the next is made, so nothing may stay held or wait for more.
		rest := content
		for _, size := range writes {
			sent, echo, done := rest[:size], make([]byte, size), make(chan error)
			rest = rest[size:]
			go func() { _, err := conn.Write(sent); done <- err }()
			_, err := io.ReadFull(conn, echo)
			require.NoError(t, err)
			require.NoError(t, <-done)
			require.Equal(t, sent, echo)
		}
		require.NoError(t, conn.(interface{ CloseWrite() error }).CloseWrite())
		_, err = conn.Read(make([]byte, 1))
		require.ErrorIs(t, err, io.EOF)
	})
}
