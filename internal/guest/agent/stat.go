package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

var statHandlers = handlers{
	guest.OpStat:          with((*agent).stat),
	guest.OpList:          with((*agent).list),
	guest.OpMakeDir:       with((*agent).makeDir),
	guest.OpMove:          with((*agent).move),
	guest.OpSetAttributes: with((*agent).setAttributes),
	guest.OpAccount:       with((*agent).account),
	guest.OpUsage:         with((*agent).usage),
}

// describer describes files, with the names that their owners had when it was made.
type describer struct{ users, groups map[uint32]string }

func newDescriber() describer {
	d := describer{map[uint32]string{}, map[uint32]string{}}
	users, _ := user.ParsePasswd(bytes.NewReader(readAccounts("/etc/passwd")))
	for _, u := range users {
		addName(d.users, u.Uid, u.Name)
	}
	groups, _ := user.ParseGroup(bytes.NewReader(readAccounts("/etc/group")))
	for _, g := range groups {
		addName(d.groups, g.Gid, g.Name)
	}
	return d
}

func addName(names map[uint32]string, id int, name string) {
	if names[uint32(id)] == "" {
		names[uint32(id)] = cutText(name, maxName)
	}
}

func nameOf(names map[uint32]string, id uint32) string {
	if name := names[id]; name != "" {
		return name
	}
	return strconv.FormatUint(uint64(id), 10)
}

func (d describer) describe(path string) (guest.StatReply, error) {
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); errors.Is(err, unix.ENOTDIR) {
		return guest.StatReply{}, refuse(guest.KindNotFound, "stat %s: %v", path, err)
	} else if err != nil {
		return guest.StatReply{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	const lastSecond = math.MaxInt64/1_000_000_000 - 1
	stat.Mtim.Sec = min(max(stat.Mtim.Sec, -lastSecond), lastSecond)
	info := guest.StatReply{Modified: stat.Mtim.Nano()}
	info.FileInfo = wiretypes.FileInfo{
		Path: path, Type: typeOf(stat.Mode), Size: max(stat.Size, 0), Mode: stat.Mode & permissionBits,
		User: nameOf(d.users, stat.Uid), Group: nameOf(d.groups, stat.Gid),
	}
	if info.Type != wiretypes.FileSymlink {
		info.Attributes = attributesOf(path)
		return info, nil
	}
	var err error
	if info.Target, err = followLinks(path); err != nil {
		info.Target, _ = os.Readlink(path) // a loop has no end
	}
	if unix.Stat(path, &stat) == nil {
		info.TargetType, info.TargetMode = typeOf(stat.Mode), stat.Mode&permissionBits
	}
	return info, nil
}

func typeOf(mode uint32) wiretypes.FileType {
	switch mode & unix.S_IFMT {
	case unix.S_IFREG:
		return wiretypes.FileRegular
	case unix.S_IFDIR:
		return wiretypes.FileDirectory
	case unix.S_IFLNK:
		return wiretypes.FileSymlink
	default:
		return wiretypes.FileOther
	}
}

// attributesOf leaves out what cannot be read, and what does not fit.
func attributesOf(path string) map[string]string {
	buf := readBuffers.Get().(*[64 << 10]byte)
	defer readBuffers.Put(buf)
	n, err := unix.Llistxattr(path, buf[:])
	if err != nil || n == 0 {
		return nil
	}
	attributes, room := map[string]string{}, guest.MaxAttributes
	for name := range strings.SplitSeq(string(buf[:n]), "\x00") {
		if !strings.HasPrefix(name, "user.") {
			continue
		}
		if n, err := unix.Lgetxattr(path, name, buf[:]); err == nil && len(name)+n <= room {
			attributes[name], room = string(buf[:n]), room-len(name)-n
		}
	}
	return attributes
}

func sendInfo(req *request, path string) error {
	info, err := newDescriber().describe(path)
	if err == nil {
		req.PutJSON(wire.TypeValue, info)
	}
	return err
}

func (*agent) stat(req *request, f guest.FileArgs) error {
	path, err := pathOf(f)
	if err != nil {
		return err
	}
	return sendInfo(req, path)
}

func (*agent) makeDir(req *request, f guest.FileArgs) error {
	given, err := pathOf(f)
	if err != nil {
		return err
	}
	if err := makeDirsFor(given, f); err != nil {
		return err
	}
	return sendInfo(req, given)
}

// makeDirsFor makes dir for the user that f names.
func makeDirsFor(dir string, f guest.FileArgs) error {
	who, err := ownerOf(f)
	if err != nil {
		return err
	}
	if dir, err = followLinks(dir); err != nil {
		return err
	}
	return makeDirs(dir, who)
}

func (*agent) move(req *request, m guest.MoveArgs) error {
	from, err := pathOf(m.From)
	if err != nil {
		return err
	}
	to, err := pathOf(m.To)
	if err != nil {
		return err
	}
	// A missing source must leave no new directories behind.
	if _, err := (describer{}).describe(from); err != nil {
		return err
	}
	parent, _ := filepath.Split(strings.TrimRight(to, "/"))
	if err := makeDirsFor(parent, m.To); err != nil {
		return err
	}
	if err := unix.Rename(from, to); errors.Is(err, unix.EXDEV) {
		return refuse(guest.KindInvalid, "%s and %s are on different file systems; run mv instead", from, to)
	} else if err != nil {
		return &os.LinkError{Op: "move", Old: from, New: to, Err: err}
	}
	return sendInfo(req, to)
}

func (*agent) setAttributes(req *request, a guest.AttributesArgs) error {
	path, err := pathOf(a.FileArgs)
	if err != nil {
		return err
	}
	for name, value := range a.Values {
		if err := unix.Setxattr(path, name, []byte(value), 0); errors.Is(err, unix.EOPNOTSUPP) {
			return refuse(guest.KindInvalid, "the file system of %s has no extended attributes", path)
		} else if err != nil {
			return &fs.PathError{Op: "set " + name + " of", Path: path, Err: err}
		}
	}
	return sendInfo(req, path)
}
