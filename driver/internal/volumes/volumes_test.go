package volumes_test

import (
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/volumes"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

func TestNodesThatShareADirectoryShareItsID(t *testing.T) {
	dir, ids := t.TempDir(), make([]string, 8)
	var nodes sync.WaitGroup
	for i := range ids {
		nodes.Go(func() {
			store, err := volumes.Open(dir, strconv.Itoa(i))
			assert.NoError(t, err)
			ids[i] = store.ID
		})
	}
	nodes.Wait()
	require.NotEmpty(t, ids[0])
	require.Len(t, slices.Compact(ids), 1)
}

func TestOnlyAVolumesOwnDirectoryIsMountedOrRemoved(t *testing.T) {
	dir := t.TempDir()
	store, err := volumes.Open(dir, "node")
	require.NoError(t, err)
	mounts, err := store.Mounts([]nodeapi.Volume{volume("volumes/b", "/z"), volume("volumes/a", "/y")})
	require.NoError(t, err)
	require.Equal(t, []sandbox.Mount{{Source: dir + "/volumes/a", Target: "/y"}, {Source: dir + "/volumes/b", Target: "/z"}}, mounts)

	for _, bad := range []string{"", "volumes", "volumes/..", "volumes/a/b", "volumes//a", "other/a"} {
		require.Equal(t, api.CodeInvalid, api.CodeOf(store.Remove(bad)), bad)
	}
	require.Equal(t, api.CodeUnsatisfiable, api.CodeOf(volumes.Store{}.Remove("volumes/a")))
	require.NoError(t, store.Remove("volumes/a"))
	require.NoDirExists(t, mounts[0].Source)
	require.DirExists(t, mounts[1].Source)
}

func volume(dir, path string) (v nodeapi.Volume) {
	v.Dir, v.Path = dir, path
	return v
}
