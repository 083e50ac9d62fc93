package conformance

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

func diff(h *Host) {
	spec := h.Spec(h.layer(map[string]string{
		"w/kept": "1", "w/deleted": "1", "w/changed": "1", "w/gone/old": "1", "w/merged/old": "1", "w/emptied/old": "1",
		"w/replaced/old": "1", "w/replaced/sub/old": "1", "w/from/moved": "1", "w/onto/old": "1", "w/link": linkTo + "/etc",
	}))
	spec.Mounts = []sandbox.Mount{{Source: h.TempDir(), Target: "/mnt/new/shared"}}
	g := h.Boot(spec)
	require.Empty(h, g.diff(), "a sandbox that has done nothing has a diff")

	g.Sh(`set -e; cd /w
		rm -r deleted gone emptied replaced onto link
		mkdir -p emptied replaced/sub link
		mv from onto
		for f in changed merged/new replaced/new /tmp/new; do echo -n 2 >$f; done
		chown 7:8 merged/new; chmod 4711 merged/new
		ln -s kept symlink; touch -d @1000.9 changed; touch -d @1000.1 /tmp/new
		echo 10.0.0.1 more >>/etc/hosts; touch /dev/shm/new /mnt/new/shared/new`)
	want := map[string]string{
		"etc": "dir", "tmp": "dir", "tmp/new": "2 at 1000", "w": "dir",
		"w/.wh.deleted": "", "w/.wh.gone": "", "w/.wh.from": "",
		"w/changed": "2 at 1000", "w/symlink": linkTo + "kept", "w/link": "dir",
		"w/merged": "dir", "w/merged/new": "2 7:8 4711",
		"w/emptied": "dir", "w/emptied/.wh..wh..opq": "",
		"w/onto": "dir", "w/onto/.wh..wh..opq": "", "w/onto/moved": "1",
		"w/replaced": "dir", "w/replaced/.wh..wh..opq": "", "w/replaced/new": "2", "w/replaced/sub": "dir",
	}
	for _, g := range []*Guest{g, h.Restore(spec, g.Save())} {
		got := g.diff()
		// These change nothing, under an opaque parent or in place of a link.
		delete(got, "w/replaced/sub/.wh..wh..opq")
		delete(got, "w/link/.wh..wh..opq")
		require.Equal(h, want, got)
	}

	g.Sh("ln /w/changed /w/twin; touch /w/twin")
	got := g.diff()
	twins := got["w/changed"] + "|" + got["w/twin"]
	require.True(h, twins == "2|= w/changed" || twins == "= w/twin|2", twins)

	g.Sh("head -c 10M /dev/zero >/big")
	require.ErrorIs(h, g.Diff(h.ctx, fullWriter{}), io.ErrShortWrite)
	require.Equal(h, "alive", g.Sh("touch /more && echo alive"))
}

type fullWriter struct{}

func (fullWriter) Write([]byte) (int, error) { return 0, io.ErrShortWrite }

// diff describes each entry of the sandbox's layer.
func (g *Guest) diff() map[string]string {
	h := g.host
	var layer bytes.Buffer
	require.NoError(h, g.Diff(h.ctx, &layer))
	entries := map[string]string{}
	for r := tar.NewReader(&layer); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return entries
		}
		require.NoError(h, err)
		body, err := io.ReadAll(r)
		require.NoError(h, err)
		text := string(body)
		switch header.Typeflag {
		case tar.TypeDir:
			text = "dir"
		case tar.TypeSymlink:
			text = linkTo + header.Linkname
		case tar.TypeLink:
			text = "= " + path.Clean(header.Linkname)
		default:
			require.Equal(h, tar.TypeReg, header.Typeflag, header.Name)
		}
		if header.Uid != 0 {
			text += fmt.Sprintf(" %d:%d %o", header.Uid, header.Gid, header.Mode)
		}
		if at := header.ModTime.Unix(); at > 0 && at < 2000 { // a time that the check has set
			text += fmt.Sprint(" at ", at)
		}
		entries[path.Clean(header.Name)] = text
	}
}
