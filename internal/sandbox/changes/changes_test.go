package changes_test

import (
	"bytes"
	"io/fs"
	"math/rand/v2"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/changes"
)

var longest = "/" + strings.Repeat("n", changes.MaxPath-1)

func encode(t *testing.T, entries ...changes.Entry) []byte {
	var out bytes.Buffer
	w := changes.NewWriter(&out)
	for _, entry := range entries {
		require.NoError(t, w.Write(entry))
	}
	require.NoError(t, w.Flush())
	return out.Bytes()
}

func decode(encoded []byte) ([]sandbox.Change, error) {
	var list changes.List
	err := list.Decode(bytes.NewReader(encoded))
	return list.Sorted(), err
}

func TestEntriesArriveSortedAndOnce(t *testing.T) {
	gone := changes.Entry{Path: "/a/\xff", Deleted: true, Mode: unix.S_IFCHR, Inode: 3}
	list, err := decode(encode(t,
		changes.Entry{Path: longest, Target: longest, Mode: unix.S_IFLNK | 0o777, Size: 1 << 40, Inode: 1, Changed: 2},
		gone, changes.Entry{Path: "/a", Opaque: true, Mode: unix.S_IFDIR | 0o3755, Inode: 4, Changed: 5}, gone))
	require.NoError(t, err)
	require.Equal(t, []sandbox.Change{
		{Path: "/a", Opaque: true, Mode: fs.ModeDir | fs.ModeSetgid | fs.ModeSticky | 0o755, Stamp: "4-5"},
		{Path: "/a/\xff", Deleted: true},
		{Path: longest, Target: longest, Mode: fs.ModeSymlink | 0o777, Size: 1 << 40, Stamp: "1-2"},
	}, list)
}

func TestDamagedListsGiveOnlyCleanPaths(t *testing.T) {
	for _, name := range []string{"", "/", "a", "/a/", "/a/../b", "/a\x00", longest + "n"} {
		_, err := decode(encode(t, changes.Entry{Path: name}))
		require.ErrorIs(t, err, changes.ErrMalformed, name)
	}
	whole := encode(t, changes.Entry{Path: "/a/b", Target: "c"}, changes.Entry{Path: "/d/e.f"})
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		damaged := bytes.Clone(whole)
		damaged[random.IntN(len(damaged))] = "\x00\x01\xff/."[random.IntN(5)]
		list, err := decode(damaged[:len(damaged)-random.IntN(3)])
		if err != nil {
			require.ErrorIs(t, err, changes.ErrMalformed)
		}
		for _, change := range list {
			require.Equal(t, path.Join("/", change.Path), change.Path)
			require.GreaterOrEqual(t, change.Size, int64(0))
		}
	}
}

func TestListIsBounded(t *testing.T) {
	var list changes.List
	var err error
	for added := 0; err == nil; added += len(longest) {
		require.LessOrEqual(t, added, 256<<20)
		err = list.Add(sandbox.Change{Path: longest})
	}
	require.ErrorIs(t, err, sandbox.ErrTooManyChanges)
}
