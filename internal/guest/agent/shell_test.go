package agent_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

// inEveryShell gives test a way to make commands for one session.
func inEveryShell(t *testing.T, test func(t *testing.T, b *box, in func(string) guest.Command)) {
	everywhere(t, func(t *testing.T, b *box) {
		for _, shell := range []string{"bash", "dash"} {
			t.Log(shell)
			test(t, b, func(text string) guest.Command {
				return filled(guest.Command{Session: "s", Shell: []string{shell, "-c"}, Script: text})
			})
			require.NoError(t, b.KillAll(b.ctx))
			b.sh("rm -f /tmp/*")
		}
	})
}

func TestSessionKeepsItsState(t *testing.T) {
	inEveryShell(t, func(t *testing.T, b *box, in func(string) guest.Command) {
		b.out(in(`cd /tmp; x=1; export y=2; f() { printf "f$1"; }`))
		require.False(t, b.isBusy())
		for text, code := range map[string]int{
			"if then fi (": 2, `echo "open`: 2, "nosuch": 127, "(exit 9)": 9, "return 4": 4, "": 0, "break": 0,
			"exec >/dev/null 2>&1 <&-": 0, "exec 3>/dev/null 4>&3": 0, "read() { :; }; echo() { :; }": 0, "set -u": 0,
			"IFS=1": 0, "# " + strings.Repeat("long", 1<<18): 0,
		} {
			require.Equal(t, code, b.run(in(text)).Exit.Code, "%.40s", text)
		}
		c := in(`f "$x"; printenv y; pwd; cat; printf oops >&2; false`)
		c.Stdin = []byte("in\x00put")
		require.Equal(t, guest.Result{Exit: guest.Exit{Code: 1}, Stdout: []byte("f12\n/tmp\nin\x00put"), Stderr: []byte("oops")}, b.run(c))
		c = in("printf 1; printf 2 >&2; cat; printf 3")
		c.MergeStderr = true
		require.Equal(t, "123", b.out(c))

		b.run(in("yes &"))
		require.Equal(t, guest.Result{Stdout: []byte("quiet")}, b.run(in("printf quiet")))
		require.True(t, b.isBusy())

		require.Equal(t, guest.Result{Exit: guest.Exit{Code: 5}, Stdout: []byte("bye"), SessionEnded: true}, b.run(in("printf bye; exit 5")))
		require.Equal(t, "/", b.out(in("echo $x$PWD")))
	})
}

// On a busy node the signal that abandons a script can arrive after the script has ended.
func TestLateSignalsKeepTheSession(t *testing.T) {
	inEveryShell(t, func(t *testing.T, b *box, in func(string) guest.Command) {
		pid := b.out(in("x=kept; printf $$"))
		b.sh("(while [ ! -e /tmp/stop ] && kill -URG " + pid + "; do sleep 0; done; touch /tmp/stopped) >/dev/null 2>&1 &")
		for range 30 {
			b.run(in(":"))
		}
		b.sh("touch /tmp/stop; until [ -e /tmp/stopped ]; do sleep 0.01; done")
		require.Equal(t, "kept", b.out(in("printf $x")))
	})
}

func TestKillKeepsTheSession(t *testing.T) {
	inEveryShell(t, func(t *testing.T, b *box, in func(string) guest.Command) {
		b.out(in("x=kept; sleep 800 &"))
		for _, text := range []string{
			"setsid sleep 901 & touch /tmp/began; sleep 902; echo too far",
			"touch /tmp/began; while :; do :; done",
			"touch /tmp/began; while :; do sleep 903; done; echo too far",
			"sleep 904 & touch /tmp/began; wait $!; echo too far",
			`f() { touch /tmp/began; sleep 905; }; g() { f; [ -z "$BASH" ] || echo too far; sleep 906; }; g; sleep 907`,
		} {
			result := b.killed(in(text), "rm /tmp/began")
			require.Equal(t, sigkill, result.Exit, text)
			require.Empty(t, string(result.Stdout), text)
			require.False(t, result.SessionEnded, text)
			require.Equal(t, "kept", b.out(in("h() { echo $x; }; h")), text)
			require.Equal(t, []string{"800"}, b.sleepers(), text)
		}

		result := b.killed(in("trap '' URG; touch /tmp/began; while :; do :; done"), "rm /tmp/began")
		require.Equal(t, sigkill, result.Exit)
		require.True(t, result.SessionEnded)
		require.Equal(t, guest.Result{Stdout: []byte("\n")}, b.run(in("echo $x")), "a shell that does not stop is replaced")
	})
}

func TestShellThatDiesBetweenCommandsIsReportedOnce(t *testing.T) {
	inEveryShell(t, func(t *testing.T, b *box, in func(string) guest.Command) {
		pid := b.out(in("echo $$"))
		b.sh("kill -9 " + pid)
		b.await("[ ! -e /proc/" + pid + " ]")
		require.True(t, b.run(in("true")).SessionEnded)
		require.False(t, b.run(in("true")).SessionEnded)

		require.NoError(t, b.EndSession(b.ctx, "s"))
		require.False(t, b.run(in("true")).SessionEnded, "the caller knows")
	})
}

func TestSessionNeverShowsItsScriptsPath(t *testing.T) {
	inEveryShell(t, func(t *testing.T, b *box, in func(string) guest.Command) {
		for _, c := range [][2]string{
			{"echo 'quoted'\nnosuch", " 2: "},
			{"if then fi (", "yntax error"},
			{"f() { nosuch; }", ""},
			{"f", "nosuch"},
			{`echo "$0 $_ $BASH_SOURCE"; f() { caller 0; }; f`, "sh "},
			{"set; env; ps axww", "PATH="},
			{"set -xv", ""},
			{"echo traced", "+ echo traced"},
			{"set +xv; echo ${unset?}", "unset"},
		} {
			command := in(c[0])
			command.MergeStderr = true
			out := string(b.run(command).Stdout)
			require.Contains(t, out, c[1], c[0])
			require.NotContains(t, out, "/dev/.paddock", c[0])
			require.NotContains(t, out, "eval '", c[0])
		}
	})
}

func TestSessionRunsOneCommandAtATime(t *testing.T) {
	inEveryShell(t, func(t *testing.T, b *box, in func(string) guest.Command) {
		wait := b.begin(in("x=1; touch /tmp/began; sleep 900"))
		b.await("[ -e /tmp/began ]")
		_, err := b.Run(b.ctx, in("true"))
		requireKind(t, guest.KindConflict, err)
		other := guest.Command{Session: "other", User: "user", Dir: "/tmp", Env: []string{"A=b"}, Script: "echo $(id -un) $PWD $A $(cat)", Stdin: []byte("c")}
		require.Equal(t, "user /tmp b c", b.out(other))

		require.NoError(t, b.EndSession(b.ctx, "s"))
		require.NoError(t, b.EndSession(b.ctx, "unknown"))
		result, err := wait()
		require.NoError(t, err)
		require.Equal(t, sigkill, result.Exit)
		require.False(t, b.isBusy())
		require.Empty(t, b.out(in("echo $x")))
		require.Equal(t, 127, b.run(guest.Command{Session: "bad", Shell: []string{"nosuch"}}).Exit.Code)
	})
}
