package agent

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

// pathOf returns a file's absolute path. It is not cleaned, since ".." after a link is not lexical.
func pathOf(f guest.FileArgs) (string, error) {
	path := string(f.Path)
	if path == "" {
		return "", refuse(guest.KindInvalid, "the path is empty")
	}
	if filepath.IsAbs(path) {
		return path, nil
	}
	return strings.TrimSuffix(filepath.Join("/", string(f.Dir)), "/") + "/" + path, nil
}

// followLinks returns the path without symbolic links that an absolute path leads to. Unlike
// filepath.EvalSymlinks it goes on where files are missing, so it names where they would be made.
func followLinks(path string) (string, error) {
	const maxLinks = 40
	resolved, rest := "/", path
	for links := 0; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next := filepath.Join(resolved, name)
		if name == "" || name == "." || name == ".." {
			resolved = next
			continue
		}
		target, err := os.Readlink(next)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, fs.ErrNotExist) {
			resolved = next
			continue
		} else if err != nil {
			return "", &fs.PathError{Op: "follow", Path: path, Err: errors.Unwrap(err)}
		}
		if links++; links > maxLinks {
			return "", &fs.PathError{Op: "follow", Path: path, Err: unix.ELOOP}
		}
		if filepath.IsAbs(target) {
			resolved = "/"
		}
		rest = target + "/" + rest
	}
	return resolved, nil
}

// owner is a uid and a gid.
type owner struct{ uid, gid int }

// ownerOf returns nil if f names no user.
func ownerOf(f guest.FileArgs) (*owner, error) {
	if f.User == "" {
		return nil, nil
	}
	who, err := lookUpUser(f.User)
	return &owner{who.uid, who.gid}, err
}

// makeDirs is os.MkdirAll that gives what it makes to who, unless that is nil.
func makeDirs(dir string, who *owner) error {
	if info, err := os.Stat(dir); err == nil && info.IsDir() {
		return nil
	} else if err == nil {
		return &fs.PathError{Op: "mkdir", Path: dir, Err: unix.ENOTDIR}
	} else if dir == "/" {
		return err
	}
	if err := makeDirs(filepath.Dir(dir), who); err != nil {
		return err
	}
	err := os.Mkdir(dir, 0o755)
	if errors.Is(err, fs.ErrExist) {
		return nil // another call was quicker
	} else if err != nil || who == nil {
		return err
	}
	return os.Lchown(dir, who.uid, who.gid)
}

func notRegular(path string) error {
	return refuse(guest.KindInvalid, "%s is not a regular file", path)
}

// plainFile is a descriptor that is kept from Go's poller, so that a read never waits for data.
type plainFile int

func (f plainFile) Read(p []byte) (int, error) {
	for {
		n, err := unix.Read(int(f), p)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err == nil && n == 0 && len(p) > 0 {
			return 0, io.EOF
		}
		return max(n, 0), err
	}
}

func (f plainFile) Close() error { return unix.Close(int(f)) }

// openRegular opens a regular file for reading, and never blocks on anything else.
func openRegular(path string) (plainFile, *unix.Stat_t, error) {
	info := new(unix.Stat_t)
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		if unix.Stat(path, info) == nil && info.Mode&unix.S_IFMT != unix.S_IFREG {
			return 0, nil, notRegular(path)
		}
		return 0, nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	if unix.Fstat(fd, info) != nil || info.Mode&unix.S_IFMT != unix.S_IFREG {
		_ = unix.Close(fd)
		return 0, nil, notRegular(path)
	}
	return plainFile(fd), info, nil
}
