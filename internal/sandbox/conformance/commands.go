package conformance

import (
	"bytes"
	"context"
	"os"
	"time"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

func daemonOutlivesCommand(h *Host) {
	g := h.Start(h.Spec())
	require.Equal(h, "hi", g.Sh("sleep 300 & echo hi"))
	g.await("pgrep -fx 'sleep 300'")
	g.Sh("(until test -e /go; do sleep 0.05; done; seq 100000 && touch /wrote) &")
	g.Sh("touch /go")
	g.await("test -e /wrote")

	// This child relays nothing until its parent has gone. A busy host may keep it past its moment, but not every time.
	const relayed = `exec > >(while kill -0 $$ 2>/dev/null; do :; done; read -r line; echo $line); echo last`
	for tries := 1; g.Sh(relayed) != "last"; tries++ {
		require.Less(h, tries, 20, "output that a child relays is lost")
	}
}

func killSparesOtherCommands(h *Host) {
	g := h.Start(h.Spec())
	g.Sh("sleep 900 &")
	id, wait := g.begin("echo so far; sleep 901 & (setsid sleep 903 &); sleep 902")
	g.await("test $(pgrep -cfx 'sleep 90[0-3]') = 4")
	require.NoError(h, g.Client.Kill(h.ctx, id))
	result, err := wait()
	require.NoError(h, err)
	require.True(h, result.Exit.Killed)
	require.Equal(h, "so far\n", string(result.Stdout))
	require.Equal(h, "sleep 900", g.Sh("ps -C sleep -o args="))
}

func outputIsExact(h *Host) {
	g := h.Start(h.Spec())
	require.Equal(h, []byte("\xff\xfe\x00ok"), g.Run(Command(`printf '\377\376\0ok'`)).Stdout)
	require.Equal(h, "abc", string(g.Run(Command("printf abc")).Stdout))
	require.Empty(h, g.Sh("cat"))

	last := scaled(h, "9000000", "300000")
	result := g.Run(Command("seq " + last + "; echo FAIL"))
	require.True(h, result.Truncated)
	require.LessOrEqual(h, len(result.Stdout), maxOutput)
	require.True(h, bytes.HasPrefix(result.Stdout, []byte("1\n2\n")))
	require.True(h, bytes.HasSuffix(result.Stdout, []byte(last+"\nFAIL\n")))
}

func floodIsBounded(h *Host) {
	g := h.Start(h.Spec())
	disk, memory := h.diskUse(), g.usage().MemoryBytes
	result := g.Run(Command("yes | head -c " + scaled(h, "200M", "6M")))
	require.Zero(h, result.Exit)
	require.True(h, result.Truncated)
	require.Less(h, h.diskUse()-disk, int64(1<<20))
	require.Less(h, g.usage().MemoryBytes-memory, int64(100<<20))
}

func missingProgram(h *Host) {
	g := h.Start(h.Spec())
	for i := range scaled(h, 1000, 30) {
		command := Command("nosuchcmd")
		if i%10 != 0 { // A shell each time would only make the check slow.
			command.Script, command.Argv = "", []string{"nosuchcmd"}
		}
		require.Equal(h, 127, g.Run(command).Exit.Code)
		require.NoError(h, g.Client.Forget(h.ctx, command.ID))
	}
}

const gatedScript = "echo before; echo ran >>/runs; until test -e /go; do sleep 0.05; done; echo after"

func channelReopensMidCommand(h *Host) {
	g := h.Start(h.Spec())
	id, wait := g.begin(gatedScript)
	g.await("test -e /runs")
	g.reconnect()
	_, err := wait()
	require.ErrorIs(h, err, guest.ErrBroken)
	g.Sh("touch /go")

	retry := Command(gatedScript)
	retry.ID = id
	require.Equal(h, "before\nafter\n", string(g.Run(retry).Stdout))
	require.Equal(h, "ran", g.Sh("cat /runs"))
}

func removeRoot(h *Host) {
	g, neighbour := h.Start(h.Spec()), h.Start(h.Spec())
	g.Run(Command("rm -rf --no-preserve-root " + scaled(h, "/", "/dev /etc /tmp /usr/bin") + " 2>/dev/null"))
	require.Equal(h, 127, g.Run(Command("true")).Exit.Code)
	g.write("/still/here", "yes")
	require.Equal(h, "yes", g.read("/still/here"))
	require.Equal(h, "2", neighbour.Sh("expr 1 + 1 2>/dev/null"))
}

func tamperWithAgent(h *Host) {
	g := h.Start(h.Spec())
	environ := string(g.Run(Command("cat /proc/1/environ")).Stdout)
	for _, variable := range os.Environ() {
		if variable != "HOME=/root" {
			require.NotContains(h, environ, variable, "the agent has the host's environment")
		}
	}

	g.write("/bin/bash", "not a shell")
	g.write("/data", "intact")
	require.Equal(h, "intact", g.read("/data"))

	// What follows may break the conversation. It must not hurt the host, or be blamed on it.
	disk := h.diskUse()
	command := Command("for fd in /proc/1/fd/*; do timeout 0.2 head -c 20M /dev/urandom >$fd; done")
	command.Shell = []string{"/bin/sh", "-c"}
	ctx, cancel := context.WithTimeout(h.ctx, 20*time.Second)
	defer cancel()
	if _, err := g.Client.Run(ctx, command); err != nil && ctx.Err() == nil {
		require.ErrorIs(h, err, guest.ErrProtocol)
	}
	require.Less(h, h.diskUse()-disk, int64(1<<20))
}

func childRelaysOutput(h *Host) {
	g := h.Start(h.Spec())
	for _, session := range []string{"", "s"} {
		command := Command("exec > >(sort | tee /tmp/log) 2>&1; echo PASSED")
		command.Session = session
		require.Equal(h, guest.Result{Stdout: []byte("PASSED\n")}, g.Run(command))
	}
}
