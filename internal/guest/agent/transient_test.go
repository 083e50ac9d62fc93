package agent_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

func TestTransientCommands(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		const size = 6 << 20
		flood := guest.Command{Script: fmt.Sprintf("head -c %d /dev/zero; touch /done", size), Transient: true, MaxOutput: 1}
		out, _ := b.follow(b.start(flood), 0)
		require.Equal(t, size, len(out), "a reader misses nothing")

		b.sh("rm /done")
		left := b.start(flood)
		leave := errors.New("leave")
		_, err := b.Output(b.ctx, left, wiretypes.Offsets{}, func(guest.Chunk) error { return leave })
		require.ErrorIs(t, err, leave)
		b.await("test -e /done") // with no reader, it does not wait

		unread := b.start(guest.Command{Script: "echo kept", Transient: true, Note: "é"})
		kept := b.start(script("true"))
		b.follow(kept, 0)
		large := b.start(guest.Command{Script: flood.Script + "; sleep 1000 >&- 2>&- &", Transient: true, MaxOutput: size})
		b.follow(large, 0)
		known := func() map[string]guest.Status {
			list, err := b.Processes(b.ctx)
			require.NoError(t, err)
			byID := map[string]guest.Status{}
			for _, p := range list {
				byID[p.ID] = p
			}
			return byID
		}
		b.sh("true")
		require.NotContains(t, known(), large)
		for range 40 {
			b.follow(b.start(guest.Command{Argv: []string{"true"}, Transient: true}), 0)
		}
		list := known()
		require.Len(t, list, 32+3)
		require.Contains(t, list, kept)
		require.Equal(t, []any{"é", wiretypes.Offsets{Stdout: 5}}, []any{list[unread].Note, list[unread].Written})
		require.Equal(t, []string{"1000"}, b.sleepers(), "forgetting kills nothing")
	})
}

func TestTimeoutOfABackgroundCommand(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		id := b.start(guest.Command{Script: "setsid sleep 1001 & sleep 1002", Timeout: 200 * time.Millisecond})
		b.reconnect()
		_, exit := b.follow(id, 0)
		require.Equal(t, guest.Exit{Code: 137, Signal: 9, Killed: true, TimedOut: true}, exit)
		b.await("! pgrep -x sleep -a | grep 100")
		_, exit = b.follow(b.start(guest.Command{Script: "exit 3", Timeout: time.Hour}), 0)
		require.Equal(t, guest.Exit{Code: 3}, exit)
	})
}

func TestLogin(t *testing.T) {
	b := inNamespaces(t)
	for want, c := range map[string]guest.Command{
		"/home/user user\n": {User: "user", Login: true},
		"/srv user\n":       {User: "user", Login: true, Dir: "/srv"},
		"/ nobody\n":        {User: "nobody", Login: true}, // whose home does not exist
		"/\n":               {User: "user"},
	} {
		c.Script = "echo $PWD $LOGNAME"
		out, _ := b.follow(b.start(c), 0)
		require.Equal(t, want, out)
	}
}
