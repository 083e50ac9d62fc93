// Package xattr says which extended attributes travel with a file, and reads them as a tar holds them.
package xattr

import (
	"errors"
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"
)

// Prefix goes before an attribute's name in a tar's PAX records.
const Prefix = "SCHILY.xattr."

// portable says whether an image may set an xattr. The rest steer the host's overlayfs or its
// security modules.
func portable(name string) bool {
	switch name {
	case "security.capability", "system.posix_acl_access", "system.posix_acl_default":
		return true
	}
	return strings.HasPrefix(name, "user.") && !strings.HasPrefix(name, "user.overlay.")
}

// Set has the values of a file's portable attributes, by name. Nil is an empty one.
type Set map[string]string

// FromRecords picks the attributes from a tar entry's PAX records. The result shares no memory with them.
func FromRecords(records map[string]string) (s Set) {
	for record, value := range records {
		if name, ok := strings.CutPrefix(record, Prefix); ok && portable(name) {
			if s == nil {
				s = Set{}
			}
			s[strings.Clone(name)] = strings.Clone(value)
		}
	}
	return s
}

// Records returns the PAX records of s, or nil if it is empty.
func (s Set) Records() map[string]string {
	if len(s) == 0 {
		return nil
	}
	records := make(map[string]string, len(s))
	for name, value := range s {
		records[Prefix+name] = value
	}
	return records
}

// Bytes is the length of all names and values.
func (s Set) Bytes() (n int) {
	for name, value := range s {
		n += len(name) + len(value)
	}
	return n
}

// Read returns the attributes of a file, and follows no link.
func Read(path string) (Set, error) {
	names, err := sized(func(b []byte) (int, error) { return unix.Llistxattr(path, b) })
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return nil, &fs.PathError{Op: "listxattr", Path: path, Err: err}
	}
	s := Set{}
	for name := range strings.SplitSeq(names, "\x00") {
		if !portable(name) {
			continue
		}
		if s[name], err = sized(func(b []byte) (int, error) { return unix.Lgetxattr(path, name, b) }); err != nil {
			return nil, &fs.PathError{Op: "getxattr", Path: path, Err: err}
		}
	}
	return s, nil
}

// sized makes a call that tells the size of its answer when it is given no buffer.
func sized(call func([]byte) (int, error)) (string, error) {
	n, err := call(nil)
	if err != nil || n == 0 {
		return "", err
	}
	b := make([]byte, n)
	if n, err = call(b); err != nil {
		return "", err
	}
	return string(b[:n]), nil
}
