package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

var statHandlers = handlers{
	guest.OpStat:          replied((*agent).stat),
	guest.OpList:          with((*agent).list),
	guest.OpMakeDir:       replied((*agent).makeDir),
	guest.OpMove:          replied((*agent).move),
	guest.OpSetAttributes: replied((*agent).setAttributes),
	guest.OpAccount:       replied((*agent).account),
	guest.OpUsage:         replied((*agent).usage),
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

func (*agent) stat(_ *request, f guest.FileArgs) (any, error) {
	path, err := pathOf(f)
	if err != nil {
		return nil, err
	}
	return newDescriber().describe(path)
}

func (*agent) makeDir(_ *request, f guest.FileArgs) (any, error) {
	given, err := pathOf(f)
	if err != nil {
		return nil, err
	}
	if err := makeDirsFor(given, f); err != nil {
		return nil, err
	}
	return newDescriber().describe(given)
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

func (*agent) move(_ *request, m guest.MoveArgs) (any, error) {
	from, err := pathOf(m.From)
	if err != nil {
		return nil, err
	}
	to, err := pathOf(m.To)
	if err != nil {
		return nil, err
	}
	// A missing source must leave no new directories behind.
	if _, err := (describer{}).describe(from); err != nil {
		return nil, err
	}
	parent, _ := filepath.Split(strings.TrimRight(to, "/"))
	if err := makeDirsFor(parent, m.To); err != nil {
		return nil, err
	}
	if err := unix.Rename(from, to); errors.Is(err, unix.EXDEV) {
		return nil, refuse(guest.KindInvalid, "%s and %s are on different file systems; run mv instead", from, to)
	} else if err != nil {
		return nil, &os.LinkError{Op: "move", Old: from, New: to, Err: err}
	}
	return newDescriber().describe(to)
}

func (*agent) setAttributes(_ *request, a guest.AttributesArgs) (any, error) {
	path, err := pathOf(a.FileArgs)
	if err != nil {
		return nil, err
	}
	for name, value := range a.Values {
		if err := unix.Setxattr(path, name, []byte(value), 0); errors.Is(err, unix.EOPNOTSUPP) {
			return nil, refuse(guest.KindInvalid, "the file system of %s has no extended attributes", path)
		} else if err != nil {
			return nil, &fs.PathError{Op: "set " + name + " of", Path: path, Err: err}
		}
	}
	return newDescriber().describe(path)
}

// directoryOf returns the path of a file that must be a directory, or a link to one.
func directoryOf(f guest.FileArgs) (string, error) {
	path, err := pathOf(f)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return "", refuse(guest.KindInvalid, "%s is not a directory", path)
	}
	return path, err
}

// listing is the answer to OpList while it is being sent.
type listing struct {
	describer
	req          *request
	count, bytes int
}

func (*agent) list(req *request, l guest.ListArgs) error {
	dir, err := directoryOf(l.FileArgs)
	if err != nil {
		return err
	}
	if err := (&listing{describer: newDescriber(), req: req}).send(dir, l.Depth); err != nil {
		return err
	}
	req.Put(wire.TypeEnd, nil)
	return nil
}

func (l *listing) send(dir string, depth int) error {
	tooLarge := refuse(guest.KindTooLarge, "the listing has more than %d entries or %d MiB; lower the depth, or run find",
		guest.MaxListed, guest.MaxListBytes>>20)
	names, err := namesIn(dir, guest.MaxListed-l.count)
	if err != nil {
		return err
	} else if len(names) > guest.MaxListed-l.count {
		return tooLarge
	}
	for _, name := range names {
		info, err := l.describe(strings.TrimRight(dir, "/") + "/" + name)
		if vanished(err) {
			continue
		} else if err != nil {
			return err
		}
		text, _ := json.Marshal(info) // strings and numbers
		l.count++
		l.bytes += len(text)
		if l.count > guest.MaxListed || l.bytes > guest.MaxListBytes {
			return tooLarge
		}
		l.req.Put(wire.TypeValue, text)
		if err := l.req.Spill(); err != nil {
			return err
		}
		if info.Type == wiretypes.FileDirectory && depth > 1 {
			if err := l.send(info.Path, depth-1); err != nil && !vanished(err) {
				return err
			}
		}
	}
	return nil
}

// vanished reports whether a file went away since its directory was read.
func vanished(err error) bool {
	return err != nil && (kindOf(err) == guest.KindNotFound || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ESRCH))
}

// namesIn returns a directory's names in order, and stops reading once it has more than limit.
func namesIn(dir string, limit int) ([]string, error) {
	// O_DIRECTORY keeps a FIFO that has taken the directory's place from blocking the call.
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	names, err := f.Readdirnames(limit + 1)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	slices.Sort(names)
	return names, err
}

// memoryUsed leaves out the page cache, which sysinfo would count.
func (p *procDir) memoryUsed() (used int64, err error) {
	fd, err := unix.Openat(p.fd, "meminfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, &fs.PathError{Op: "open", Path: "/proc/meminfo", Err: err}
	}
	defer unix.Close(fd)
	text, err := io.ReadAll(plainFile(fd))
	for line := range strings.Lines(string(text)) {
		var name string
		var kiB int64
		_, _ = fmt.Sscan(line, &name, &kiB) // other lines do not matter
		switch name {
		case "MemTotal:":
			used += kiB << 10
		case "MemAvailable:":
			used -= kiB << 10
		}
	}
	return used, err
}

func (a *agent) usage(_ *request, _ struct{}) (any, error) {
	memory, err := a.commands.proc.memoryUsed()
	if err != nil {
		return nil, err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return nil, os.NewSyscallError("statfs", err)
	}
	return guest.Footprint{Memory: memory, Disk: int64(disk.Blocks-disk.Bfree) * disk.Bsize}, nil
}
