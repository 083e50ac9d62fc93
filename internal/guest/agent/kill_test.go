package agent_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

func TestKillFindsEveryProcessOfOneCommand(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		daemon := script("setsid sleep 800 &")
		b.out(daemon)
		result := b.killed(script(`echo so far
			sleep 901 & setsid sleep 902 & (setsid env -i /bin/sleep 903 &)
			(ulimit -m 5; sleep 904 &); (ulimit -m 5; setsid sleep 905; :) &
			trap '' TERM; sleep 906; echo too far`), "[ $(pgrep -cf 'sleep 90[1-6]$') = 6 ]")
		require.Equal(t, sigkill, result.Exit)
		require.Equal(t, "so far\n", string(result.Stdout))
		require.Equal(t, "1", b.sh("pgrep -cx sleep -r RSDT"))
		require.Equal(t, []string{"800"}, b.sleepers())

		require.NoError(t, b.Kill(b.ctx, daemon.ID))
		require.False(t, b.isBusy())
		require.Zero(t, b.run(daemon).Exit, "it had ended by itself")
		requireKind(t, guest.KindNotFound, b.Kill(b.ctx, "unknown"))
	})
}

func TestKillFollowsSudoAndSu(t *testing.T) {
	b := inGVisor(t)
	b.sh("echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user")
	b.killed(guest.Command{User: "user", Script: `sudo setsid -f sleep 901; sudo su - user -c 'setsid -f sleep 902'; sleep 903`},
		"[ $(pgrep -cf '^sleep 90[1-3]$') = 3 ]")
	require.False(t, b.isBusy())
}

// hopper is never the same process for long, and never in the same session.
const hopper = `python3 -c '
import os
open("/began", "w").close()
while True:
    try:
        if os.fork(): os._exit(0)
        os.setsid()
    except OSError: pass'; sleep 900`

func TestKillBeatsRunaways(t *testing.T) {
	for name, text := range map[string]string{
		"fork bomb": `ulimit -u 32; python3 -c '
import os, time
while True:
    try: os.fork() or os.setsid()
    except OSError: open("/began", "w").close(); time.sleep(0.05)'`,
		"hopper": hopper,
	} {
		t.Run(name, func(t *testing.T) {
			b := inGVisor(t)
			b.start(guest.Command{Argv: []string{"sleep", "700"}, Service: true})
			for _, kill := range []func(id string) error{
				func(id string) error { return b.Kill(b.ctx, id) },
				func(string) error { return b.KillAll(b.ctx) },
			} {
				c := guest.Command{ID: script("").ID, User: "user", Script: text}
				b.sh("chmod 777 /; rm -f /began")
				wait := b.begin(c)
				b.await("[ -e /began ]")
				require.NoError(t, kill(c.ID))
				_, err := wait()
				require.NoError(t, err)
				b.await("! pgrep -u user -r Z")
				require.Equal(t, "0", b.sh("pgrep -cu user; true"))
				require.Equal(t, []string{"700"}, b.sleepers())
			}
		})
	}
}

func TestKillAllSparesServices(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		b.sh("setsid sleep 901 &")
		require.NoError(t, b.KillAll(b.ctx))
		require.False(t, b.isBusy())

		service := b.start(guest.Command{Script: "setsid sleep 700 &", Service: true})
		b.follow(service, 0)
		b.out(guest.Command{Session: "s", Script: "x=1; sleep 902 &"})
		b.sh("ulimit -m 1; setsid sleep 903 &")
		id := b.start(script("sleep 904"))
		b.await("[ $(pgrep -cf '^sleep [79]0') = 4 ]")
		require.NoError(t, b.KillAll(b.ctx))
		require.Equal(t, []string{"700"}, b.sleepers())
		_, exit := b.follow(id, 0)
		require.Equal(t, sigkill, exit)
		require.Empty(t, b.out(guest.Command{Session: "s", Script: "echo $x"}))
	})
}

func TestMemoryGuard(t *testing.T) {
	b := inGVisor(t)
	const hog = `python3 -c 'import time
l = []
while True: l.append(b"x" * (1 << 20)); time.sleep(0.002)'`
	b.sh("setsid sleep 800 &")
	require.Equal(t, guest.Exit{Code: 137, Signal: 9, OOMKilled: true}, b.run(script(hog)).Exit)
	require.Equal(t, guest.Exit{OOMKilled: true}, b.run(script("for i in 1 2 3 4; do "+hog+" & done; wait")).Exit)
	b.sh("dd if=/dev/zero of=/big bs=1M count=300; dd if=/big of=/dev/null bs=1M")
	b.sh(`python3 -c 'b"x" * (200 << 20)'`)
	require.Equal(t, []string{"800"}, b.sleepers())
}
