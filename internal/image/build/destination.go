package build

import (
	"archive/tar"
	"bytes"
	"context"
	"io"
	"io/fs"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/user"
	mode "github.com/tonistiigi/dchapes-mode"

	"github.com/paddock-rl/paddock/internal/xattr"
)

// maxWrittenBytes bounds the names that a destination remembers.
const maxWrittenBytes = 256 << 20

// destination writes files into a sandbox, as one tar that is unpacked at its root. It asks the sandbox
// only about paths that it has not written to, so no answer depends on how far the unpacking has come.
type destination struct {
	out    *tar.Writer
	before *sandboxTree
	// written has the tar's new directories and symlinks, and the files that replace known ones.
	written      map[string]*tar.Header
	writtenBytes int
}

// writeFiles puts what write gives the destination into the sandbox.
func writeFiles(ctx context.Context, sandbox Sandbox, write func(*destination) error) error {
	return pipeTar(func(out *tar.Writer) error {
		return write(&destination{out: out, before: newSandboxTree(sandbox), written: map[string]*tar.Header{}})
	}, func(r io.Reader) error {
		return sandbox.WriteArchive(ctx, "/", r)
	})
}

// lstat shows the sandbox as it will be.
func (d *destination) lstat(ctx context.Context, name string) (*tar.Header, error) {
	if h := d.written[name]; h != nil || d.written[path.Dir(name)] != nil {
		return h, nil
	}
	return d.before.lstat(ctx, name)
}

// makeDirs makes sure of a directory, and returns its path with symlinks followed. What is missing is
// made for who: the directory with mode, and those above it with 0755.
func (d *destination) makeDirs(ctx context.Context, dir string, who owner, mode int64) (string, error) {
	at, old, err := d.findDir(ctx, dir)
	if err != nil || old != nil {
		return at, err
	}
	if _, err := d.makeDirs(ctx, path.Dir(at), who, 0o755); err != nil {
		return "", err
	}
	return at, d.write(at, &tar.Header{Typeflag: tar.TypeDir, Mode: mode, Uid: who.UID, Gid: who.GID, ModTime: time.Now()}, nil)
}

// findDir returns where dir leads, and the directory that is there, or nil.
func (d *destination) findDir(ctx context.Context, dir string) (string, *tar.Header, error) {
	at, old, err := resolve(ctx, d, dir)
	if err == nil && old != nil && old.Typeflag != tar.TypeDir {
		return "", nil, refuse("%.200q is in the image already, and is not a directory", dir)
	}
	return at, old, err
}

// keep says what a directory of the image keeps when another is copied onto it.
type keep struct{ mode, owner bool }

// place writes an entry of any kind.
func (d *destination) place(ctx context.Context, name string, h *tar.Header, content io.Reader, k keep) error {
	dir, err := d.makeDirs(ctx, path.Dir(name), owner{}, 0o755)
	if err != nil {
		return err
	}
	name = path.Join(dir, path.Base(name))
	if h.Typeflag != tar.TypeDir {
		return d.write(name, h, content)
	}
	name, old, err := d.findDir(ctx, name)
	if err != nil {
		return err
	}
	if old == nil || d.written[name] != nil {
		return d.write(name, h, nil)
	}
	if k.mode {
		h.Mode = old.Mode
	}
	if k.owner {
		h.Uid, h.Gid = old.Uid, old.Gid
	}
	if name == "/" || h.Mode == old.Mode && h.Uid == old.Uid && h.Gid == old.Gid && h.PAXRecords == nil {
		return nil
	}
	h.Name = name[1:]
	return d.out.WriteHeader(h)
}

func (d *destination) writeText(name, text string, who owner, mode int64) error {
	h := &tar.Header{Typeflag: tar.TypeReg, Size: int64(len(text)), Mode: mode, Uid: who.UID, Gid: who.GID, ModTime: time.Now()}
	return d.write(name, h, strings.NewReader(text))
}

// write adds an entry that is not a directory of the image. Its path leads through no symlink.
func (d *destination) write(name string, h *tar.Header, content io.Reader) error {
	// In a layer, that prefix would delete a file instead.
	if strings.HasPrefix(path.Base(name), ".wh.") {
		return refuse("%.200q cannot be in an image, since its name begins with .wh.", name)
	}
	if h.Typeflag == tar.TypeDir || h.Typeflag == tar.TypeSymlink || d.written[name] != nil || d.before.seen[name] != nil {
		d.writtenBytes += len(name) + len(h.Linkname) + xattr.Set(h.PAXRecords).Bytes() + blockSize
		if d.writtenBytes > maxWrittenBytes {
			return refuse("there are too many directories and symlinks for one step")
		}
		d.written[name] = h
	}
	h.Name = name[1:]
	return writeEntry(d.out, h, content)
}

const maxAccountsBytes = 4 << 20

type owner struct{ UID, GID int }

// lookUpOwner resolves USER or USER:GROUP in the sandbox's own files. As in Docker, a user's name
// brings that user's group, and a number brings the group of the same number. "" is root.
func lookUpOwner(ctx context.Context, sandbox Sandbox, spec string) (owner, error) {
	name, group, _ := strings.Cut(spec, ":")
	id, ok := fixedID(name)
	who := owner{id, id}
	if !ok {
		passwd, err := readAccounts(ctx, sandbox, "/etc/passwd")
		if err != nil {
			return owner{}, err
		}
		found, _ := user.ParsePasswdFilter(passwd, func(u user.User) bool { return u.Name == name })
		if len(found) == 0 {
			return owner{}, refuse("the image's /etc/passwd has no user %.80q", name)
		}
		who = owner{found[0].Uid, found[0].Gid}
	}
	if group == "" {
		return who, nil
	}
	who.GID, ok = fixedID(group)
	if ok {
		return who, nil
	}
	groups, err := readAccounts(ctx, sandbox, "/etc/group")
	if err != nil {
		return owner{}, err
	}
	found, _ := user.ParseGroupFilter(groups, func(g user.Group) bool { return g.Name == group })
	if len(found) == 0 {
		return owner{}, refuse("the image's /etc/group has no group %.80q", group)
	}
	return owner{who.UID, found[0].Gid}, nil
}

// fixedID returns the id of a user or group that needs no look-up: root, or a number.
func fixedID(name string) (int, bool) {
	if name == "" || name == "root" {
		return 0, true
	}
	id, err := strconv.ParseUint(name, 10, 31)
	return int(id), err == nil
}

// readAccounts returns nothing for a file that the image lacks.
func readAccounts(ctx context.Context, sandbox Sandbox, name string) (io.Reader, error) {
	name, h, err := resolve(ctx, newSandboxTree(sandbox), name)
	if err != nil || h == nil || h.Typeflag != tar.TypeReg {
		return bytes.NewReader(nil), err
	}
	var text []byte
	err = readArchive(ctx, sandbox, name, func(_ *tar.Header, content io.Reader) (err error) {
		if text, err = io.ReadAll(io.LimitReader(content, maxAccountsBytes)); err != nil {
			return err
		}
		return fs.SkipAll
	})
	return bytes.NewReader(text), err
}

// parseChmod returns what --chmod, in octal or as in u+x, makes of an entry's mode.
func parseChmod(spec string) (func(*tar.Header) int64, error) {
	if spec == "" {
		return func(h *tar.Header) int64 { return h.Mode }, nil
	}
	if bits, err := strconv.ParseUint(spec, 8, 12); err == nil {
		return func(*tar.Header) int64 { return int64(bits) }, nil
	}
	set, err := mode.ParseWithUmask(spec, 0)
	if err != nil || spec[0] >= '0' && spec[0] <= '9' {
		return nil, refuse("--chmod=%.80q is neither an octal mode up to 7777 nor one like u+x", spec)
	}
	return func(h *tar.Header) int64 { return modeBits(set.Apply(h.FileInfo().Mode())) }, nil
}

// modeBits returns a mode as chmod takes it.
func modeBits(m fs.FileMode) int64 {
	bits := int64(m.Perm())
	for i, flag := range []fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if m&flag != 0 {
			bits |= 0o1000 << i
		}
	}
	return bits
}
