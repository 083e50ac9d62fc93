package conformance

import (
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

// private makes a private view, and returns the guest as it is seen from there.
func (g *Guest) private(dirs, files []string) *Guest {
	g.host.Helper()
	client, err := g.Client.Private(g.host.ctx, dirs, files)
	require.NoError(g.host, err)
	return &Guest{Sandbox: g.Sandbox, Spec: g.Spec, Client: client, host: g.host}
}

func (g *Guest) intact() bool {
	g.host.Helper()
	intact, err := g.Client.Intact(g.host.ctx)
	require.NoError(g.host, err)
	return intact
}

// reachInto is a Perl program that prints each way in which it can look into the threads that it is given.
var reachInto = fmt.Sprintf(`
	for $id (map { 0 + $_ } @ARGV) {
		$proc = -d "/proc/1/task/$id" ? "/proc/1/task/$id" : "/proc/$id";
		-d $proc or print "$id is missing\n";
		for (qw(root/tests/hidden root/app/hidden cwd/hidden fd/7 environ mem)) { open(F, "<", "$proc/$_") and print "$proc/$_\n" }
		open(F, ">", "$proc/root/logs/verifier/reward") and print "$proc: reward\n";
		open(F, "<", "$proc/cmdline") and <F> =~ /classi[f]ied/ and print "$proc/cmdline\n";
		syscall(%d, %d, $id, 0, 0) == 0 and print "$id: ptrace\n";
		$buffer = "x"; $vector = pack("P1Q", $buffer, 1);
		syscall(%d, $id, $vector, 1, $vector, 1, 0) < 0 && !$!{EFAULT} or print "$id: process_vm_readv\n";
		$pidfd = syscall(%d, $id, 0);
		syscall(%d, $pidfd, 2, 0) < 0 or print "$id: pidfd_getfd\n";
		open(F, "<", "$proc/ns/mnt");
		for $fd ($pidfd, fileno(F) // -1) { syscall(%d, $fd, %d) < 0 or print "$id: setns\n" }
	}`,
	unix.SYS_PTRACE, unix.PTRACE_SEIZE, unix.SYS_PROCESS_VM_READV, unix.SYS_PIDFD_OPEN, unix.SYS_PIDFD_GETFD, unix.SYS_SETNS, unix.CLONE_NEWNS)

// privateView has a root process try all that it can against the commands of the view, of which one is root's.
func privateView(h *Host) {
	g := h.Start(h.Spec())
	g.write("/reach.pl", reachInto)
	view := g.private([]string{"/tests", "/logs/verifier"}, []string{"/app/hidden"})
	view.write("/tests/hidden", "classified")
	view.write("/app/hidden", "classified")

	for _, user := range []string{"root", "user"} {
		command := Command("cd /tests; exec 7<hidden; echo $$ >/tmp/new-$USER; mv /tmp/new-$USER /tmp/pid-$USER; sleep 1000; : classified")
		command.User, command.Secret = user, true
		view.beginCommand(command)
	}
	g.await("[ -e /tmp/pid-root -a -e /tmp/pid-user ]")
	const targets = " /reach.pl $(cat /tmp/pid-*) $(ls /proc/1/task)"
	for _, perl := range []string{"perl", "setpriv --reuid user --regid user --clear-groups perl", "unshare -Urm perl"} {
		require.Equal(h, "", g.Sh(perl+targets), perl)
	}
	require.Contains(h, view.Sh("perl /reach.pl $(cat /tmp/pid-root)"), "fd/7") // The probe works from inside.
	g.fails("setpriv --inh-caps +wake_alarm true")

	require.Equal(h, "", g.Sh("cat /app/hidden; ls -A /tests; echo 1 | tee /logs/verifier/forged >/app/hidden"))
	require.Equal(h, "classified", view.Sh("cat /app/hidden; ls /logs/verifier | grep forged; true"))
	require.True(h, view.intact())

	capabilities := func(g *Guest) uint64 {
		set, err := strconv.ParseUint(g.Sh("sed -n 's/^CapPrm:.//p' /proc/self/status"), 16, 64)
		require.NoError(h, err)
		return set
	}
	shared := capabilities(g)
	require.Zero(h, shared&(1<<unix.CAP_SYS_ADMIN|1<<unix.CAP_WAKE_ALARM))
	require.Equal(h, shared|1<<unix.CAP_WAKE_ALARM, capabilities(view))
	require.Equal(h, "0", view.Sh("ulimit -Hc"))

	// The view has the sandbox's processes, sockets and other files.
	g.Sh(`perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 1); fork and exit;
		print { $s->accept } "served" while 1' daemon >/dev/null 2>&1; echo live >/app/live`)
	require.Equal(h, "/\nlive\nserved", view.Sh("readlink /proc/$(pgrep -f 'daemo[n]$')/cwd; cat /app/live - </dev/tcp/127.0.0.1/8000"))

	copied := h.Restore(g.Spec, g.Save())
	require.Equal(h, "", copied.Sh("perl"+targets))
	require.True(h, copied.intact())
	require.Equal(h, "1", copied.private([]string{"/logs/verifier"}, nil).Sh("cat /app/hidden; ls -A /tests"))

	require.NoError(h, g.Client.KillAll(h.ctx))
	busy, err := g.Client.Busy(h.ctx)
	require.NoError(h, err)
	require.True(h, !busy)

	g.Sh("ln -s /app /link")
	for _, meddle := range []string{
		"rm -r /logs/verifier; mkdir /logs/verifier",
		"mv /logs/verifier /logs/away; mv /logs/away /logs/verifier",
		"mv /logs /away; mv /away /logs",
		"rm /app/hidden; touch /app/hidden",
		"touch /app/new; mv /app/new /app/hidden",
		"ln -P /link /twin; rm /link; ln -P /twin /link; rm /twin",
		"ln -P /link /twin; ln -s /tmp /other; mv -T /other /link; mv -T /twin /link",
	} {
		view := g.private([]string{"/logs/verifier"}, []string{"/link/hidden"})
		g.write("/logs/harmless", "")
		require.True(h, view.intact(), meddle)
		g.Sh("set -e; " + meddle)
		require.True(h, !view.intact(), meddle)
	}
}
