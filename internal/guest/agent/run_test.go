package agent_test

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

func TestRun(t *testing.T) {
	big := bytes.Repeat([]byte("0123456789abcdef"), 1<<18)
	long := strings.Repeat("x", 128<<10)
	const tooLong = " bytes, and Linux takes at most 131071 in one; pass it in a file or on stdin\n"
	everywhere(t, func(t *testing.T, b *box) {
		b.sh(`mkdir /own; printf '#!/bin/sh\necho own' >/own/ls; chmod +x /own/ls; touch /own/plain
			echo extra:x:4242:user >>/etc/group`)
		for name, c := range map[string]struct {
			guest.Command
			stdout, stderr string
			exit           guest.Exit
		}{
			"exact bytes":      {Command: script(`printf '\377\376\0ok'; printf abc >&2; exit 3`), stdout: "\xff\xfe\x00ok", stderr: "abc", exit: guest.Exit{Code: 3}},
			"merged":           {Command: guest.Command{Script: "echo 1; echo 2 >&2; echo 3", MergeStderr: true}, stdout: "1\n2\n3\n"},
			"no stdin":         {Command: script("cat")},
			"stdin":            {Command: guest.Command{Script: "wc -c", Stdin: big}, stdout: "4194304\n"},
			"unread stdin":     {Command: guest.Command{Script: "true", Stdin: big}},
			"signal":           {Command: script("kill -TERM $$"), exit: guest.Exit{Code: 143, Signal: 15}},
			"broken pipe":      {Command: script("yes | head -1; echo ${PIPESTATUS[0]}; trap -p"), stdout: "y\n141\n"},
			"own PATH":         {Command: guest.Command{Argv: []string{"ls"}, Env: []string{"PATH=/bin", "PATH=/own"}}, stdout: "own\n"},
			"relative":         {Command: guest.Command{Argv: []string{"./ls"}, Dir: "/own"}, stdout: "own\n"},
			"shell":            {Command: guest.Command{Shell: []string{"python3", "-c"}, Script: "print(6*7)"}, stdout: "42\n"},
			"defaults":         {Command: script("echo $USER $HOME $PWD $(umask)"), stdout: "root /root / 0022\n"},
			"descriptors":      {Command: guest.Command{Argv: []string{"ls", "/proc/self/fd"}}, stdout: "0\n1\n2\n3\n"},
			"user":             {Command: guest.Command{Script: "echo $USER $HOME >/dev/stderr; id -G | grep -c 4242", User: "user"}, stdout: "1\n", stderr: "user /home/user\n"},
			"user and group":   {Command: guest.Command{Script: "id -Gn", User: "user:extra"}, stdout: "extra\n"},
			"numbers":          {Command: guest.Command{Script: "id -u; id -G; echo $HOME", User: "777:888"}, stdout: "777\n888\n/\n"},
			"long script":      {Command: script("x='" + strings.Repeat("é$", 340_000) + "'; echo $# ${x: -1}; cat"), stdout: "0 $\n"},
			"longest argument": {Command: guest.Command{Argv: []string{"true", long[1:]}}},
			"long argument":    {Command: guest.Command{Argv: []string{"true", "a", long}}, stderr: "paddock: the argument argv[2] has 131072" + tooLong, exit: guest.Exit{Code: 126}},
			"long variable":    {Command: guest.Command{Script: "true", Env: []string{"A=" + long}}, stderr: `paddock: the variable "A" has 131074` + tooLong, exit: guest.Exit{Code: 126}},
			"no program":       {Command: guest.Command{Argv: []string{"nosuch"}}, stderr: "paddock: nosuch: command not found\n", exit: guest.Exit{Code: 127}},
			"not executable":   {Command: guest.Command{Argv: []string{"/own/plain"}}, stderr: "paddock: /own/plain: permission denied\n", exit: guest.Exit{Code: 126}},
			"no directory":     {Command: guest.Command{Script: "true", Dir: "/no"}, stderr: "paddock: cannot enter the directory /no: no such file or directory\n", exit: guest.Exit{Code: 126}},
		} {
			result := b.run(c.Command)
			require.Equal(t, []any{c.stdout, c.stderr, c.exit}, []any{string(result.Stdout), string(result.Stderr), result.Exit}, name)
		}
		result := b.run(guest.Command{Script: "true", User: "ghost"})
		require.Equal(t, 126, result.Exit.Code)
		require.Contains(t, string(result.Stderr), `"ghost"`)
		require.False(t, b.isBusy())
	})
}

func TestOutputKeepsItsEnds(t *testing.T) {
	var all strings.Builder
	for i := range 100_000 {
		fmt.Fprintln(&all, i+1)
	}
	whole := all.String()
	ends := func(limit int) string {
		if limit >= len(whole) {
			return whole
		}
		return whole[:limit/2] + whole[len(whole)-(limit-limit/2):]
	}
	everywhere(t, func(t *testing.T, b *box) {
		for _, limit := range []int{0, 1, 7, 65523, 131046, 200_001, len(whole) - 1, len(whole), 2 * len(whole)} {
			c := script("seq 100000")
			c.MaxOutput = limit
			result, err := b.Run(b.ctx, c)
			require.NoError(t, err)
			require.True(t, ends(limit) == string(result.Stdout), limit)
			require.Equal(t, limit < len(whole), result.Truncated, limit)

			result, err = b.Wait(b.ctx, c.ID, limit/3)
			require.NoError(t, err)
			require.True(t, ends(limit/3) == string(result.Stdout), limit)
		}
	})
}

func TestChildrenOutliveRunAndKeepWriting(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		require.Equal(t, "hi", b.sh(`(until [ -e /go ]; do sleep 0.02; done; head -c 5M /dev/zero && touch /done) & echo hi`))
		require.True(t, b.isBusy())
		b.sh("touch /go")
		b.await("[ -e /done ]")
		b.await("[ $(pgrep -cP 1) = 1 ]") // the orphan was reaped
		require.Equal(t, "end\n", string(b.run(script("yes & echo end >&2")).Stderr))
		require.Equal(t, "served", b.sh("echo served"))
	})
}

func TestCommandsOutliveCallsAndClients(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		c := script("echo ran >>/count; until [ -e /go ]; do sleep 0.02; done; cat /count")
		wait := b.begin(c)
		b.await("[ -e /count ]")
		cancelled, cancel := context.WithCancel(b.ctx)
		go cancel()
		_, err := b.Run(cancelled, c)
		require.ErrorIs(t, err, context.Canceled)
		b.reconnect()
		_, err = wait()
		require.ErrorIs(t, err, guest.ErrBroken)

		b.sh("touch /go")
		result, err := b.Wait(b.ctx, c.ID, 100)
		require.NoError(t, err)
		require.Equal(t, "ran\n", string(result.Stdout))
		require.Equal(t, "ran", b.out(c))
		_, err = b.Start(b.ctx, c)
		requireKind(t, guest.KindConflict, err)

		require.NoError(t, b.Forget(b.ctx, c.ID, "unknown"))
		_, err = b.Wait(b.ctx, c.ID, 100)
		requireKind(t, guest.KindNotFound, err)
	})
}

func TestFinishedCommandsAreBoundedAndLeakNothing(t *testing.T) {
	b := inNamespaces(t)
	const count = "ls /proc/1/fd | wc -l"
	b.run(guest.Command{ID: "first", Script: "true"})
	before := b.out(guest.Command{Script: count, Session: "probe"})
	for i := range 1100 {
		b.run(guest.Command{Argv: []string{[]string{"true", "/nosuch"}[i%2]}, Stdin: []byte("x")})
	}
	_, err := b.Wait(b.ctx, "first", 1)
	requireKind(t, guest.KindNotFound, err)
	b.out(guest.Command{Script: "until [ $(" + count + ") -le " + before + " ]; do sleep 0.02; done", Session: "probe"})
}

func TestMalformedCommandsAreRefused(t *testing.T) {
	b := inNamespaces(t)
	for _, c := range []guest.Command{
		{Script: "true", Stdin: make([]byte, 4<<20)},
		{ID: "a", MaxOutput: -1},
		{ID: "a", Argv: []string{"true"}, Session: "s"},
		{ID: "a", OpenStdin: true},
	} {
		_, err := b.Run(b.ctx, c)
		requireKind(t, guest.KindInvalid, err)
	}
	_, err := b.Run(b.ctx, script(strings.Repeat("x", 9<<20)))
	requireKind(t, guest.KindTooLarge, err)
}

func TestAgentSurvivesItsGuest(t *testing.T) {
	b := inGVisor(t)
	b.sh(`for s in $(seq 64); do case $s in 9|19) ;; *) kill -$s 1;; esac; done; echo noise >/proc/1/fd/1; true`)
	require.Equal(t, "0", b.sh(`echo $(( 0x$(awk '/CapBnd/{print $2}' /proc/self/status) & (1<<24 | 1<<12) ))`))
	require.NotZero(t, b.run(script("ulimit -u unlimited")).Exit.Code)

	b.sh("rm /etc/passwd /etc/group; mkfifo /etc/passwd; ln -s /dev/zero /etc/group")
	require.Equal(t, "root", b.out(guest.Command{Argv: []string{"printenv", "USER"}, User: "root"}))
	b.run(guest.Command{Argv: []string{"rm", "-rf", "--no-preserve-root", "/"}})
	require.Equal(t, 127, b.run(script("true")).Exit.Code)
	b.write(guest.File{Path: "/a/b"}, "text")
	require.Equal(t, "text", b.read("/a/b"))
}

func TestAgentRefusesToRunOutsideASandbox(t *testing.T) {
	agent, _ := parts(t)
	out, err := exec.Command(agent).CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(out), "must be PID 1")

	exists := exec.Command(agent, "--exists")
	exists.Stdin = strings.NewReader(strings.Join([]string{t.TempDir(), agent, agent + "/below", agent + ".not", ""}, "\x00"))
	out, err = exists.Output()
	require.NoError(t, err)
	require.Equal(t, "1100", string(out))
}
