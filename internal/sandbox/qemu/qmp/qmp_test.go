package qmp_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/qmp"
)

// scripted returns a client of a monitor that says what no sound QEMU would. answer gets each command
// and its id, as JSON. The runtime's own tests have the real monitor.
func scripted(t *testing.T, answer func(command, id string) string) *qmp.Client {
	ours, theirs := net.Pipe()
	var server sync.WaitGroup
	server.Go(func() {
		defer theirs.Close()
		for in := json.NewDecoder(theirs); ; {
			var request struct {
				Execute string
				ID      json.RawMessage
			}
			if in.Decode(&request) != nil {
				return
			}
			if request.Execute != "qmp_capabilities" {
				fmt.Fprint(theirs, answer(request.Execute, string(request.ID)))
			}
		}
	})
	c := qmp.New(ours)
	t.Cleanup(func() {
		c.Close()
		server.Wait()
	})
	return c
}

func TestRepliesFindTheirCallers(t *testing.T) {
	c := scripted(t, func(command, id string) string {
		return `{"return": "for an earlier client", "id": "1"}` + "\r\n" + `{"event": "STOP"}` + "\r\n" +
			strings.Repeat(fmt.Sprintf(`{"return": %q, "id": %s}`+"\r\n", command, id), 3)
	})
	var callers sync.WaitGroup
	for i := range 20 {
		callers.Go(func() {
			var got string
			assert.NoError(t, c.Call(t.Context(), fmt.Sprint(i), nil, &got))
			assert.Equal(t, fmt.Sprint(i), got)
		})
	}
	callers.Wait()
	require.Len(t, c.Changed(), 1)
}

func TestACallCanFailOrBeGivenUp(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	c := scripted(t, func(command, id string) string {
		if command == "ignored" {
			cancel()
			return ""
		}
		return fmt.Sprintf(`{"error": {"desc": "no\n%s"}, "id": %s}`+"\n", strings.Repeat("o", 10_000), id)
	})
	require.ErrorIs(t, c.Call(ctx, "ignored", nil, nil), context.Canceled)
	err := c.Call(t.Context(), "refused", nil, nil)
	require.ErrorContains(t, err, `refused: QEMU said "no\noo`)
	require.Less(t, len(err.Error()), 1000)
}

func TestGarbageClosesTheClient(t *testing.T) {
	for _, garbage := range []string{"not JSON\n", `{"id": 5}` + "\n", strings.Repeat(" ", 2*qmp.MaxMessageBytes)} {
		c := scripted(t, func(string, string) string { return garbage })
		require.ErrorIs(t, c.Call(t.Context(), "first", nil, nil), qmp.ErrClosed)
		<-c.Done()
		require.ErrorIs(t, c.Call(t.Context(), "second", nil, nil), qmp.ErrClosed)
	}
}
