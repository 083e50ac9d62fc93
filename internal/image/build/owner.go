package build

import (
	"archive/tar"
	"bytes"
	"context"
	"io"
	"io/fs"
	"strconv"
	"strings"

	"github.com/moby/sys/user"
	mode "github.com/tonistiigi/dchapes-mode"
)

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
