package agent_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

func at(path string) guest.File { return guest.File{Path: path} }

func (b *box) stat(path string) wiretypes.FileInfo {
	b.t.Helper()
	info, err := b.Stat(b.ctx, at(path))
	require.NoError(b.t, err)
	return info
}

// errOf drops the result of a call.
func errOf[T any](_ T, err error) error { return err }

func TestDescribingFiles(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		made, err := b.MakeDir(b.ctx, guest.File{Dir: "/w", Path: "d/e", User: "user"})
		require.NoError(t, err)
		require.Equal(t, []any{"/w/d/e", wiretypes.FileDirectory, "user"}, []any{made.Path, made.Type, made.User})
		b.sh(`cd /w; echo hi > f; chown 4321:user f; chmod 2750 f; touch -d @1700000000.5 f; touch -d 9999-01-01 d/e/late
			ln -s f link; ln -s link chain; ln -s d into; ln -s nowhere dangling; ln -s loop loop; mkfifo fifo; touch $'\xff'`)

		require.Equal(t, wiretypes.FileInfo{
			Path: "/w/f", Type: wiretypes.FileRegular, Size: 3, Mode: 0o2750, User: "4321", Group: "user", ModifiedAt: time.Unix(1700000000, 5e8).UTC(),
		}, b.stat("/w/f"))
		for link, want := range map[string]string{"chain": "/w/f file", "into": "/w/d directory", "dangling": "/w/nowhere ", "loop": "loop "} {
			info := b.stat("/w/" + link)
			require.Equal(t, "symlink "+want, fmt.Sprintf("%s %s %s", info.Type, info.Target, info.TargetType))
		}
		require.Equal(t, wiretypes.FileOther, b.stat("/w/fifo").Type)

		list := func(dir string, depth int) string {
			entries, err := b.List(b.ctx, at(dir), depth)
			require.NoError(t, err)
			var names []string
			for _, entry := range entries {
				names = append(names, strings.TrimPrefix(entry.Path, "/w/"))
			}
			return strings.Join(names, " ")
		}
		require.Equal(t, "chain d dangling f fifo into link loop \ufffd", list("/w/", 1))
		require.Equal(t, "chain d d/e d/e/late dangling f fifo into link loop \ufffd", list("/w", 9))
		require.Equal(t, "into/e", list("/w/into", 1))
		require.Contains(t, list("/proc", 2), "/proc/1/stat")

		attributes := map[string]string{"user.a": "1", "user.é": "two"}
		_, err = b.SetAttributes(b.ctx, at("/w/link"), attributes)
		require.NoError(t, err)
		moved, err := b.Move(b.ctx, at("/w/f"), guest.File{Path: "/w/new/g", User: "user"})
		require.NoError(t, err)
		require.Equal(t, []any{"/w/new/g", attributes, "user"}, []any{moved.Path, moved.Attributes, b.stat("/w/new").User})

		for _, err := range []error{
			errOf(b.Stat(b.ctx, at("/w/f"))),
			errOf(b.Stat(b.ctx, at("/w/new/g/below"))),
			errOf(b.List(b.ctx, at("/w/f"), 1)),
			errOf(b.Move(b.ctx, at("/w/f"), at("/w/unmade/f"))),
			errOf(b.Stat(b.ctx, at("/w/unmade"))),
			errOf(b.SetAttributes(b.ctx, at("/w/f"), attributes)),
			errOf(b.Account(b.ctx, "nobody-at-all")),
		} {
			requireKind(t, guest.KindNotFound, err)
		}
		for _, err := range []error{
			errOf(b.List(b.ctx, at("/w/fifo"), 1)),
			errOf(b.MakeDir(b.ctx, at("/w/new/g"))),
			errOf(b.MakeDir(b.ctx, guest.File{Path: "/w/x", User: "nobody-at-all"})),
			errOf(b.Move(b.ctx, at("/w/d"), at("/w/d/e/inside"))),
			errOf(b.Move(b.ctx, at("/w/new/g"), at("/dev/g"))),
		} {
			requireKind(t, guest.KindInvalid, err)
		}
	})
}

func TestListingPastTheLimitIsRefused(t *testing.T) {
	b := inNamespaces(t)
	// Long paths reach the limit on bytes with few files.
	b.sh(`d=/w$(printf '/%0250d' $(seq 15)); mkdir -p $d; cd $d; seq 9000 | xargs touch`)
	requireKind(t, guest.KindTooLarge, errOf(b.List(b.ctx, at("/w"), 99)))
	require.NoError(t, b.Err())
}

// changes returns what a watch has seen since the last call.
func (b *box) changes(id string) string {
	b.t.Helper()
	got, err := b.WatchEvents(b.ctx, id, -1, 0)
	require.NoError(b.t, err)
	var lines []string
	for _, event := range got.Events {
		lines = append(lines, fmt.Sprint(event.Change, " ", event.Path))
	}
	return strings.Join(lines, ", ")
}

func TestWatches(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		b.sh("mkdir -p /w/old /out; ln -s /out /w/link")
		require.NoError(t, b.Watch(b.ctx, "flat", at("/w"), false))
		require.NoError(t, b.Watch(b.ctx, "deep", at("/w"), true))
		for _, step := range []struct{ script, flat, deep string }{
			{"echo a > f; echo b >> f", "create f, write f", "create f, write f"},
			{"chmod 600 f; chmod 700 old", "chmod f, chmod old", "chmod f, chmod old"},
			{"mv f old/g", "rename f", "rename f, create old/g"},
			{"mv old new", "rename old, create new", "rename old, create new"},
			{"rm new/g", "", "remove new/g"},
			{"mv new /out", "rename new", "rename new"},
			{"touch /out/new/x link/y", "", ""},
		} {
			b.sh("cd /w; " + step.script)
			require.Equal(t, []string{step.flat, step.deep}, []string{b.changes("flat"), b.changes("deep")}, step.script)
		}

		// Whether or not the file came before the watch on its directory.
		b.sh("mkdir -p /w/a/b/c; : > /w/a/b/c/f")
		require.Contains(t, b.changes("deep"), "create a/b/c/f")

		b.reconnect()
		b.write(at("/w/a/put"), "1")
		require.Equal(t, "create a/put, write a/put", b.changes("deep"))
		b.write(at("/w/a/put"), "2")
		seen, err := b.WatchEvents(b.ctx, "deep", -1, time.Hour)
		require.NoError(t, err)
		require.Equal(t, []wiretypes.FileEvent{{Change: wiretypes.ChangeWrite, Path: "a/put"}}, seen.Events)
		again, err := b.WatchEvents(b.ctx, "deep", seen.Next-1, time.Hour)
		require.NoError(t, err)
		require.Equal(t, seen, again)
		for _, from := range []int64{0, seen.Next + 1} {
			requireKind(t, guest.KindInvalid, errOf(b.WatchEvents(b.ctx, "deep", from, 0)))
		}

		b.start(script("sleep 0.05; mkdir /w/later"))
		seen, err = b.WatchEvents(b.ctx, "deep", seen.Next, time.Hour)
		require.NoError(t, err)
		require.Equal(t, []wiretypes.FileEvent{{Change: wiretypes.ChangeCreate, Path: "later"}}, seen.Events)

		b.sh("cd /w/later; seq -f %0250g 4500 | xargs touch")
		require.True(t, strings.HasSuffix(b.changes("deep"), ", overflow "))
		after := strings.Repeat("a", 255) + "/" + strings.Repeat("b", 255)
		b.sh("mkdir -p /w/" + after)
		require.Contains(t, b.changes("deep"), "create "+after, "what was read takes no room")

		require.NoError(t, b.EndWatch(b.ctx, "deep"))
		require.NoError(t, b.EndWatch(b.ctx, "deep"))
		requireKind(t, guest.KindNotFound, errOf(b.WatchEvents(b.ctx, "deep", -1, 0)))
		requireKind(t, guest.KindNotFound, b.Watch(b.ctx, "x", at("/missing"), false))
		requireKind(t, guest.KindInvalid, b.Watch(b.ctx, "x", at("/etc/passwd"), false))
	})
}

func TestAbandonedWatchesMakeRoom(t *testing.T) {
	b := inNamespaces(t)
	for i := range 64 {
		require.NoError(t, b.Watch(b.ctx, fmt.Sprint(i), at("/srv"), false))
	}
	requireKind(t, guest.KindConflict, b.Watch(b.ctx, "more", at("/srv"), false))
	require.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(b.ctx, 50*time.Millisecond)
		defer cancel()
		b.WatchEvents(ctx, "7", -1, time.Hour)
		return b.Watch(b.ctx, "more", at("/srv"), false) == nil
	}, time.Minute, time.Millisecond)
	requireKind(t, guest.KindNotFound, errOf(b.WatchEvents(b.ctx, "7", -1, 0)))
	require.Empty(t, b.changes("8"))
}

func TestUsage(t *testing.T) {
	b := inGVisor(t)
	before, err := b.Usage(b.ctx)
	require.NoError(t, err)
	b.sh("head -c 16M /dev/zero > /big; head -c 32M /dev/zero > /dev/shm/big")
	after, err := b.Usage(b.ctx)
	require.NoError(t, err)
	require.InDelta(t, 16<<20, after.Disk-before.Disk, 1<<20)
	require.Greater(t, after.Memory-before.Memory, int64(24<<20))
}
