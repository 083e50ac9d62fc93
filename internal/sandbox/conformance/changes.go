package conformance

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

// listedChanges is given a copy of the sandbox that diff has just booted, with its layer and mount. That spares a boot.
func listedChanges(h *Host, g *Guest) {
	require.Empty(h, g.changes(), "a sandbox that has done nothing has changes")

	g.Sh(`set -e; cd /w
		rm -r deleted gone replaced onto; mkdir replaced; mv from onto
		for f in changed merged/new replaced/new draft .wh.odd $'\xff\n'; do echo -n 22 >"$f"; done
		mv draft renamed; ln renamed twin; chmod 4711 merged/new; ln -s kept symlink; mkfifo fifo
		echo 10.0.0.1 more >>/etc/hosts; touch /dev/shm/new /mnt/new/shared/new`)
	before := g.changes()
	const file = "-rw-r--r-- 2"
	require.Equal(h, map[string]string{
		"/etc": "dir", "/w": "dir", "/w/deleted": "deleted", "/w/gone": "deleted", "/w/from": "deleted",
		"/w/changed": file, "/w/.wh.odd": file, "/w/\xff\n": file, "/w/renamed": file, "/w/twin": file,
		"/w/symlink": linkTo + "kept", "/w/fifo": "prw-r--r-- 0", "/w/merged": "dir", "/w/merged/new": "urwx--x--x 2",
		"/w/replaced": "opaque", "/w/replaced/new": file, "/w/onto": "opaque", "/w/onto/moved": "-rw-r--r-- 1",
	}, describeChanges(before))

	// One write puts the file's time back, one goes through another name, and one through a mapping.
	g.Sh(`set -e; cd /w; touch -r changed /dev/shm/time; echo -n 33 >changed; touch -r /dev/shm/time changed; echo -n 33 >twin
		python3 -Sc 'import mmap; file = open(".wh.odd", "r+b"); mmap.mmap(file.fileno(), 0)[0] = 51'`)
	after := g.changes()
	for name, differs := range map[string]bool{
		"/w/changed": true, "/w/renamed": true, "/w/.wh.odd": true, "/w/merged/new": false, "/w/onto/moved": false,
	} {
		require.Equal(h, differs, before[name].Stamp != after[name].Stamp, name)
	}

	g.Sh(`cd /w; perl -e '$name = "d" x 250; for (1..20) { mkdir $name; chdir $name or die }'`)
	deep := g.changes()
	require.Equal(h, len(after)+16, len(deep))

	// A runtime that must read the holes gives up instead.
	g.Sh("truncate -s 1T /w/sparse")
	if list, err := g.Changes(h.ctx); !errors.Is(err, sandbox.ErrTooManyChanges) {
		require.NoError(h, err)
		require.True(h, slices.ContainsFunc(list, func(c sandbox.Change) bool { return c.Size == 1<<40 }))
	}
	g.Sh("rm /w/sparse")
	require.Equal(h, describeChanges(deep), describeChanges(g.changes()))
}

// changes returns the sandbox's changes by path.
func (g *Guest) changes() map[string]sandbox.Change {
	list, err := g.Changes(g.host.ctx)
	require.NoError(g.host, err)
	require.True(g.host, slices.IsSortedFunc(list, func(a, b sandbox.Change) int { return strings.Compare(a.Path, b.Path) }))
	byPath := map[string]sandbox.Change{}
	for _, change := range list {
		byPath[change.Path] = change
	}
	return byPath
}

func describeChanges(changes map[string]sandbox.Change) map[string]string {
	described := map[string]string{}
	for name, change := range changes {
		switch {
		case change.Deleted:
			described[name] = "deleted"
		case change.Opaque:
			described[name] = "opaque"
		case change.Mode.IsDir():
			described[name] = "dir"
		case change.Target != "":
			described[name] = linkTo + change.Target
		default:
			described[name] = fmt.Sprint(change.Mode, " ", change.Size)
		}
	}
	return described
}
