package share

import (
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// tree is one mount's directory. Every path from the guest is checked and opened here.
//
// The guest's kernel follows symbolic links itself, so the tree never has to. That is why it is no os.Root,
// which does: with no link and no "..", a file has one path, and a rule about paths cannot be got around.
type tree struct {
	top      int
	readOnly bool
	// covered are the paths on which other mounts lie. Their files must not be reached through this one,
	// which may be writable where they are not.
	covered []string
}

func openTree(m sandbox.Mount, all []sandbox.Mount) (*tree, error) {
	top, err := unix.Open(m.Source, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: m.Source, Err: err}
	}
	t := &tree{top: top, readOnly: m.ReadOnly}
	for _, other := range all {
		if inside, ok := strings.CutPrefix(path.Clean(other.Target), path.Clean(m.Target)+"/"); ok {
			t.covered = append(t.covered, inside)
		}
	}
	for _, name := range t.covered {
		t.makeMountPoint(name)
	}
	return t, nil
}

// makeMountPoint is done for every guest, since a restored one loses a mount whose directory is not there.
// What cannot be made is left for the guest to report.
func (t *tree) makeMountPoint(name string) {
	if above := path.Dir(name); above != "." {
		t.makeMountPoint(above)
	}
	_, _ = t.make(&wire.Request{Args: wire.Args{Attr: wire.Attr{Mode: unix.S_IFDIR | 0o755}}, Path: name})
}

func (t *tree) close() { closeFD(t.top) }

func closeFD(fd int) { _ = unix.Close(fd) }

// intent is what a request would do at a path. Each includes those before it.
type intent int

const (
	look intent = iota
	create
	change
	// displace takes the name from the file that has it.
	displace
)

func (t *tree) allow(name string, want intent) error {
	if name != "." {
		for part := range strings.SplitSeq(name, "/") {
			if part == "" || part == "." || part == ".." {
				return unix.EINVAL
			}
		}
	}
	if want > look && t.readOnly {
		return unix.EROFS
	}
	if want == displace && name == "." {
		return unix.EBUSY
	}
	for _, covered := range t.covered {
		switch {
		case strings.HasPrefix(name, covered+"/"):
			return unix.EACCES
		case want >= change && name == covered, want == displace && strings.HasPrefix(covered, name+"/"):
			return unix.EBUSY
		}
	}
	return nil
}

// resolve returns a descriptor that only points at a file, or at a symbolic link itself.
func (t *tree) resolve(name string, flags uint64) (int, error) {
	return unix.Openat2(t.top, name, &unix.OpenHow{
		Flags:   flags | unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
}

// find is resolve for a name from the guest.
func (t *tree) find(name string, want intent) (int, error) {
	if err := t.allow(name, want); err != nil {
		return -1, err
	}
	return t.resolve(name, 0)
}

// parent returns the directory that has, or would have, a name from the guest, and the name's last part.
func (t *tree) parent(name string, want intent) (dir int, base string, err error) {
	if err := t.allow(name, want); err != nil {
		return -1, "", err
	}
	dir, err = t.resolve(path.Dir(name), unix.O_DIRECTORY)
	return dir, path.Base(name), err
}

// open opens a plain file or a directory. It looks before it opens, since the opening of a device or a
// pipe is itself an act.
func (t *tree) open(name string, want intent) (int, error) {
	found, err := t.find(name, want)
	if err != nil {
		return -1, err
	}
	defer closeFD(found)
	attr, err := wire.AttrOf(found)
	if err != nil {
		return -1, err
	}
	if kind := attr.Mode & unix.S_IFMT; kind != unix.S_IFREG && kind != unix.S_IFDIR {
		return -1, unix.EPERM
	}
	if want == look {
		// Readers of one volume must not learn from its times what the others have read.
		return unix.Open(wire.ProcPath(found), unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NOATIME, 0)
	}
	// The kernel drops these bits at a write by anyone but root.
	if attr.Mode&unix.S_IFMT == unix.S_IFREG && attr.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
		if err := wire.Apply(found, wire.SetMode, attr); err != nil {
			return -1, err
		}
	}
	return unix.Open(wire.ProcPath(found), unix.O_WRONLY|unix.O_CLOEXEC, 0)
}
