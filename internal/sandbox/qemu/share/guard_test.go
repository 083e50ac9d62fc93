package share_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/share"
)

// bare is a guest with no kernel, which can send any request.
type bare struct {
	server  *share.Server
	session *channel.Session
	wire.Codec
}

func newBare(t *testing.T, mounts ...sandbox.Mount) *bare {
	port, dial := socketPair(t)
	server, err := share.Start(dial(), mounts, func(int64) {})
	require.NoError(t, err)
	sessions := make(chan *channel.Session, 1)
	var serving sync.WaitGroup
	serving.Go(func() {
		channel.Serve(port, channel.Config{Version: wire.Version}, func(s *channel.Session) { sessions <- s })
	})
	t.Cleanup(func() {
		server.Close()
		port.Close()
		serving.Wait()
	})
	b := &bare{server: server, session: <-sessions}
	b.Stream, err = b.session.Open(t.Context())
	require.NoError(t, err)
	return b
}

func (b *bare) call(t require.TestingT, r wire.Request) wire.Reply {
	require.NoError(t, b.WriteRequest(&r))
	reply, err := b.ReadReply()
	require.NoError(t, err)
	return reply
}

func TestNoRequestLeavesItsMount(t *testing.T) {
	top := t.TempDir()
	outside, fixed, open := filepath.Join(top, "outside"), filepath.Join(top, "fixed"), filepath.Join(top, "open")
	logs := filepath.Join(open, "a/logs")
	write(t, outside, "secret", "secret")
	write(t, fixed, "file", "fixed")
	write(t, logs, "file", "logged")
	b := newBare(t,
		sandbox.Mount{Source: open, Target: "/alloc"},
		sandbox.Mount{Source: logs, Target: "/alloc/a/logs", ReadOnly: true},
		sandbox.Mount{Source: fixed, Target: "/fixed", ReadOnly: true})
	guarded := func(t require.TestingT) []map[string]string {
		return []map[string]string{describe(t, outside, true), describe(t, fixed, true), describe(t, logs, true)}
	}
	before := guarded(t)
	paths := []string{
		".", "", "..", "file", "x", "a", "a/logs", "a/logs/file", "a/logs/new", "a//logs/file", "./a/logs/file", "a/logs/", "a/../a/logs/file",
		"out", "out/secret", "out/new", "leak", "inner", "inner/file", "../outside/secret", outside + "/secret", "x\x00", "pipe", "device",
	}
	// The writable mount's own files may have been moved or removed.
	plant := func(t require.TestingT) {
		for _, name := range []string{"out", "leak", "inner", "pipe", "device", "x", "file"} {
			require.NoError(t, os.RemoveAll(filepath.Join(open, name)))
		}
		require.NoError(t, os.Symlink("../outside", filepath.Join(open, "out")))
		require.NoError(t, os.Symlink(outside+"/secret", filepath.Join(open, "leak")))
		require.NoError(t, os.Symlink("a/logs", filepath.Join(open, "inner")))
		require.NoError(t, unix.Mkfifo(filepath.Join(open, "pipe"), 0o666))
		require.NoError(t, unix.Mknod(filepath.Join(open, "device"), unix.S_IFCHR|0o666, int(unix.Mkdev(1, 5))))
	}
	check := func(t require.TestingT, r wire.Request) {
		if reply := b.call(t, r); r.Op == wire.Read {
			require.NotContains(t, []string{"secret", "\x00\x00\x00\x00\x00\x00"}, string(reply.Data), r.Path)
		} else if r.Op == wire.List {
			require.NotContains(t, string(reply.Data), "secret", r.Path)
		}
	}
	attr := wire.Attr{Mode: unix.S_IFREG | 0o6777, UID: 7, GID: 8, Size: 1}

	for op := range wire.Space + 2 {
		for _, path := range paths {
			for mount := range uint32(3) {
				r := wire.Request{Args: wire.Args{Op: op, Mount: mount, Again: true, Set: ^wire.SetSize, Size: 6, Attr: attr}, Path: path, Data: []byte("x")}
				check(t, r)
				r.Path, r.Data, r.Set = "x", []byte(path), wire.SetSize
				check(t, r)
			}
			plant(t)
		}
		require.Equal(t, before, guarded(t), "operation %d", op)
	}
	rapid.Check(t, func(t *rapid.T) {
		plant(t)
		for range 30 {
			attr.Mode = rapid.SampledFrom([]uint32{unix.S_IFREG, unix.S_IFDIR, unix.S_IFLNK, unix.S_IFCHR}).Draw(t, "kind") | 0o6777
			check(t, wire.Request{
				Args: wire.Args{
					Op: wire.Op(rapid.IntRange(1, int(wire.Space)).Draw(t, "op")), Again: rapid.Bool().Draw(t, "again"),
					Set: wire.Fields(rapid.Byte().Draw(t, "set")), Size: 6, Attr: attr,
				},
				Path: rapid.SampledFrom(paths).Draw(t, "path"), Data: []byte(rapid.SampledFrom(paths).Draw(t, "data")),
			})
		}
		require.Equal(t, before, guarded(t))
	})
	require.Len(t, describe(t, top, false), len(describe(t, open, false))+5, "nothing was made beside the mounts")
}

func TestRefusals(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "file", "text")
	require.NoError(t, unix.Mkfifo(filepath.Join(dir, "pipe"), 0o666))
	b := newBare(t, sandbox.Mount{Source: dir, Target: "/open"}, sandbox.Mount{Source: dir, Target: "/fixed", ReadOnly: true})
	for _, c := range []struct {
		args wire.Args
		path string
		want unix.Errno
	}{
		{wire.Args{Op: wire.Write, Mount: 1}, "file", unix.EROFS},
		{wire.Args{Op: wire.Write, Offset: -1}, "file", unix.EINVAL},
		{wire.Args{Op: wire.Write}, "pipe", unix.EPERM},
		{wire.Args{Op: wire.Read, Size: wire.MaxData + 1}, "file", unix.EINVAL},
		{wire.Args{Op: wire.Change, Set: wire.SetSize, Attr: wire.Attr{Size: 1 << 63}}, "file", unix.EINVAL},
		{wire.Args{Op: wire.List}, "file", unix.ENOTDIR},
		{wire.Args{Op: wire.Remove, Attr: wire.Attr{Mode: unix.S_IFDIR}}, ".", unix.EBUSY},
		{wire.Args{Op: wire.Remove}, "absent", unix.ENOENT},
		{wire.Args{Op: wire.Make, Attr: wire.Attr{Mode: unix.S_IFREG}}, "file", unix.EEXIST},
		{wire.Args{Op: wire.Make, Attr: wire.Attr{Mode: unix.S_IFDIR}, Again: true}, "file", unix.EEXIST},
		{wire.Args{Op: wire.Make, Attr: wire.Attr{Mode: unix.S_IFBLK}}, "new", unix.EPERM},
		{wire.Args{Op: wire.Stat}, strings.Repeat("n", 256), unix.ENAMETOOLONG},
		{wire.Args{Op: 200}, "file", unix.ENOSYS},
	} {
		reply := b.call(t, wire.Request{Args: c.args, Path: c.path, Data: []byte("x")})
		require.Equal(t, c.want, unix.Errno(reply.Errno), "%+v", c)
	}
}

func TestChangedProgramLosesSetuid(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "program", "text")
	require.NoError(t, unix.Chmod(filepath.Join(dir, "program"), 0o6755))
	b := newBare(t, sandbox.Mount{Source: dir, Target: "/mnt"})
	require.Zero(t, b.call(t, wire.Request{Args: wire.Args{Op: wire.Write}, Path: "program", Data: []byte("x")}).Errno)
	require.EqualValues(t, unix.S_IFREG|0o755, b.call(t, wire.Request{Args: wire.Args{Op: wire.Stat}, Path: "program"}).Attr.Mode)
}

func TestBrokenProtocolStopsTheServer(t *testing.T) {
	for name, r := range map[string]wire.Request{
		"mount": {Args: wire.Args{Op: wire.Stat, Mount: 1}},
		"path":  {Path: strings.Repeat("n", wire.MaxPath+1)},
		"data":  {Data: make([]byte, wire.MaxData+1)},
	} {
		b := newBare(t, sandbox.Mount{Source: t.TempDir(), Target: "/mnt"})
		require.NoError(t, b.server.Err())
		var sender sync.WaitGroup
		sender.Go(func() { b.WriteRequest(&r) })
		<-b.server.Done()
		require.ErrorIs(t, b.server.Err(), channel.ErrProtocol, name)
		b.session.Fail(channel.ErrBroken)
		sender.Wait()
	}
}

func TestStreamsAreBounded(t *testing.T) {
	b := newBare(t, sandbox.Mount{Source: t.TempDir(), Target: "/mnt"})
	var last io.Reader
	for range wire.MaxStreams {
		var err error
		last, err = b.session.Open(t.Context())
		require.NoError(t, err)
	}
	_, err := last.Read(make([]byte, 1))
	require.ErrorIs(t, err, channel.ErrReset)
}

func TestBadSource(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "file", "")
	_, dial := socketPair(t)
	for name, says := range map[string]string{"file": "not a directory", "absent": "no such file"} {
		conn := dial()
		_, err := share.Start(conn, []sandbox.Mount{{Source: dir, Target: "/a"}, {Source: filepath.Join(dir, name), Target: "/b"}}, func(int64) {})
		require.ErrorContains(t, err, says)
		require.ErrorContains(t, err, "/b")
		require.ErrorIs(t, conn.Close(), os.ErrClosed)
	}
}
