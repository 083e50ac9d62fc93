package agent_test

import (
	"archive/tar"
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

// private makes a private view, and returns the box as it is seen from there.
func (b *box) private(dirs, files []string) *box {
	b.t.Helper()
	view := *b
	var err error
	view.Client, err = b.Private(b.ctx, dirs, files)
	require.NoError(b.t, err)
	return &view
}

func (b *box) requireIntact() {
	b.t.Helper()
	intact, err := b.Intact(b.ctx)
	require.NoError(b.t, err)
	require.True(b.t, intact)
}

func TestFilesOfAPrivateView(t *testing.T) {
	t.Parallel()
	everywhere(t, func(t *testing.T, b *box) {
		b.sh(`mkdir -p /tests/sub /app/was-dir/sub; echo old >/tests/sub/old; chown 7:8 /tests; chmod 1750 /tests
			echo shared >/app/kept; ln -s /etc/passwd /app/was-link; ln -s /tests /app/tests; touch /was-file`)
		view := b.private(
			[]string{"/tests", "/tests/sub", "/was-file", "/new/\xff"},
			[]string{"/app/kept", "/app/was-dir", "/app/was-link", "/app/tests/nested"})
		view.requireIntact()
		require.Equal(t, "7:8 1750\nold", view.sh("stat -c '%u:%g %a' /tests; cat /tests/sub/old /app/kept /app/was-* /tests/nested"))

		require.NoError(t, view.WriteFile(b.ctx, guest.File{Path: "/app/kept", User: "user", Mode: 0o400}, strings.NewReader("1")))
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, name := range []string{"app/was-dir", "app/was-link", "tests/nested", "tests/new", "was-file/new"} {
			require.NoError(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: 1}))
			w.Write([]byte("2"))
		}
		require.NoError(t, w.Close())
		require.NoError(t, view.WriteArchive(b.ctx, guest.File{Path: "/"}, &archive))
		require.NoError(t, view.Remove(b.ctx, guest.File{Path: "/tests/sub/old"}))

		const all = "cat /app/kept /app/was-* /tests/{nested,new,sub/old} /was-file/new 2>/dev/null; true"
		require.Equal(t, "user 400\n122222", view.sh("stat -c '%U %a' /app/kept; "+all))
		require.Equal(t, "shared\nold", b.sh(all))
		require.NoError(t, view.Remove(b.ctx, guest.File{Path: "/app/kept"}))
		require.NoError(t, view.Remove(b.ctx, guest.File{Path: "/was-file"}))
		require.Equal(t, "2222", view.sh(all))
		view.requireIntact()

		// A call that waits for the host keeps no other out of the view, and leaves no thread there.
		view.sh("head -c 8M /dev/zero >/tests/big")
		body, _, err := view.ReadFile(b.ctx, guest.File{Path: "/tests/big"}, 8<<20)
		require.NoError(t, err)
		for range 20 {
			_, err = view.Stat(b.ctx, guest.File{Path: "/tests/big"})
			require.NoError(t, err)
			_, err = b.Stat(b.ctx, guest.File{Path: "/tests/big"})
			requireKind(t, guest.KindNotFound, err)
		}
		require.Equal(t, "shared\nold", b.private(nil, nil).sh(all))
		require.NoError(t, body.Close())
	})
}

func TestPrivateViewThatTheGuestSpoils(t *testing.T) {
	t.Parallel()
	b := inGVisor(t)
	b.sh("touch /file; ln -s /loop /loop; ln -s / /top; mkdir /huge; truncate -s 1T /huge/sparse")
	for dir, kind := range map[string]guest.Kind{
		"relative": guest.KindInvalid, "/file/dir": guest.KindConflict, "/loop/dir": guest.KindConflict, "/top": guest.KindConflict,
		"/huge": guest.KindNoSpace,
	} {
		_, err := b.Private(b.ctx, []string{dir}, nil)
		requireKind(t, kind, err)
	}
	_, err := b.Intact(b.ctx)
	requireKind(t, guest.KindConflict, err)
}

func TestPrivateCommandsAreKilledLikeOthers(t *testing.T) {
	t.Parallel()
	b := inGVisor(t)
	view := b.private([]string{"/tests"}, nil)
	command := filled(guest.Command{Script: "setsid sleep 901 & sleep 902", User: "user"})
	wait := view.begin(command)
	b.await("[ $(pgrep -c sleep) -ge 2 ]")
	require.NoError(t, b.Kill(b.ctx, command.ID))
	result, err := wait()
	require.NoError(t, err)
	require.Equal(t, sigkill, result.Exit)
	require.Empty(t, b.sleepers())
	require.True(t, view.run(script("tail /dev/zero")).Exit.OOMKilled)
}

func TestSecretScriptRunsAsAnyOther(t *testing.T) {
	t.Parallel()
	everywhere(t, func(t *testing.T, b *box) {
		view := b.private(nil, nil)
		for _, shell := range [][]string{nil, {"/bin/sh", "-euc"}} {
			for _, text := range []string{
				"", `echo "$0 $# 'é' \\"; cat; env | sort; exit 3`, "cat <<'END'\n$x `y`\nEND\n# the end", "false; echo on", "missing",
				"trap 'echo last' EXIT; false", "echo 1\nif", "echo \x00", "x='" + strings.Repeat("é", 200_000) + "'; echo ${#x}",
			} {
				command := guest.Command{Script: text, Shell: shell, User: "user", Stdin: []byte("input")}
				plain := view.run(command)
				command.Secret = true
				secret := view.run(command)
				require.Equal(t, plain.Exit, secret.Exit, "%.40s", text)
				require.Equal(t, string(plain.Stdout), string(secret.Stdout), "%.40s", text)
			}
		}
		require.NotContains(t, view.out(guest.Command{Script: "cat /proc/$$/cmdline; : classified", Secret: true}), "classified")
		require.Equal(t, "2", view.out(guest.Command{Script: "print 1 + 1", Shell: []string{"perl", "-e"}, Secret: true}))
	})
}
