package imagefs

import (
	"crypto/sha256"
	"encoding/binary"
	"sync"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/fspath"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
)

// number is the inode number of the file at a path. It has 53 bits, which JavaScript can hold exactly. Among
// 100,000 files, two share one with a chance of one in two million.
func number(path string) uint64 {
	sum := sha256.Sum256([]byte(path))
	return max(binary.LittleEndian.Uint64(sum[:])>>11, 1)
}

// hostFile identifies a file on this node.
type hostFile struct {
	device uint32
	inode  uint64
}

// hardLinks gives a file that has several names the number of the one that the guest used first.
type hardLinks struct {
	mu sync.Mutex
	// names has that first name of each such file, and is part of a snapshot.
	names []string
	// byFile is not, since it holds only on one node. It is nil until it is needed.
	byFile map[hostFile]string
}

// firstName returns the first name of file, of which name is one. locate finds the file that has a name.
func (l *hardLinks) firstName(file hostFile, name string, locate func(string) (hostFile, error)) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byFile == nil {
		l.byFile = make(map[hostFile]string, len(l.names))
		for _, earlier := range l.names {
			if found, err := locate(earlier); err == nil {
				l.byFile[found] = earlier
			}
		}
	}
	if first, ok := l.byFile[file]; ok {
		return first
	}
	l.names, l.byFile[file] = append(l.names, name), name
	return name
}

func (fs *filesystem) locate(ctx context.Context, name string) (hostFile, error) {
	at := fs.at(fs.host.Root())
	at.Path = fspath.Parse(name)
	stat, err := fs.vfsfs.VirtualFilesystem().StatAt(ctx, fs.creds, at, &vfs.StatOptions{Mask: linux.STATX_INO})
	return hostFile{stat.DevMinor, stat.Ino}, err
}
