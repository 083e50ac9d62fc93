package disk

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// An image is plain EROFS, with no compression and no optional feature, so that any kernel since 5.4
// reads it. It has, in this order: the superblock; the inodes, each followed by its extended attributes
// and, if it is a small directory or link, its content; the other directories and links; the files.
const (
	blockBits    = 12
	blockSize    = 1 << blockBits
	superblockAt = 1024
	firstInodeAt = superblockAt + 128
	magic        = 0xe0f5e1e2

	// An inode's number is its offset in slots.
	slotSize        = 32
	inodeSize       = 64
	xattrHeaderSize = 12
	entrySize       = 12

	formatExtended = 1
	layoutInline   = 2 << 1
)

var le = binary.LittleEndian

// xattrPrefixes are stored as their place in this list, counted from 1.
var xattrPrefixes = []string{"user.", "system.posix_acl_access", "system.posix_acl_default", "trusted.", "lustre.", "security."}

// entryTypes are what a directory says of each kind of file.
var entryTypes = map[uint32]byte{
	unix.S_IFREG: 1, unix.S_IFDIR: 2, unix.S_IFCHR: 3, unix.S_IFBLK: 4, unix.S_IFIFO: 5, unix.S_IFSOCK: 6, unix.S_IFLNK: 7,
}

func writeImage(ctx context.Context, w io.Writer, layers []string) error {
	t, err := readTree(ctx, layers)
	if err != nil {
		return err
	}
	blocks, err := place(t.inodes)
	if err != nil {
		return err
	}
	out := &imageWriter{ctx: ctx, out: bufio.NewWriterSize(w, 1<<20), buf: t.buf}
	out.put(superblockAt, superblock(t.inodes, blocks))
	for i, n := range t.inodes {
		record := append(n.header(i), n.encodeXattrs()...)
		if n.inline {
			record = append(record, n.content()...)
		}
		out.put(int64(n.number)*slotSize, record)
	}
	for _, n := range t.inodes {
		if !n.is(unix.S_IFREG) && n.block != 0 {
			out.put(int64(n.block)*blockSize, n.content())
		}
	}
	for i, top := range t.tops {
		if err := within(unix.AT_FDCWD, layers[i]+"/.", func(dir *os.File) error { return out.copyFiles(dir, top) }); err != nil {
			return err
		}
	}
	out.put(blocks*blockSize, nil)
	return out.out.Flush()
}

// place gives every inode its number and its blocks, and returns how many blocks the image has.
func place(inodes []*inode) (blocks int64, err error) {
	offset := int64(firstInodeAt)
	for _, n := range inodes {
		if n.is(unix.S_IFDIR) {
			n.size = int64(len(n.content()))
		}
		size := inodeSize + int64(len(n.encodeXattrs()))
		if size > 4*math.MaxUint16 {
			return 0, errors.New("a file has more than 255 KiB of extended attributes")
		}
		n.inline = !n.is(unix.S_IFREG) && n.size > 0 && size+n.size < blockSize-firstInodeAt
		if n.inline {
			size += n.size
		}
		// Inline content must lie in the inode's block.
		if offset%blockSize+size > blockSize {
			offset = roundUp(offset, blockSize)
		}
		n.number = uint64(offset / slotSize)
		offset = roundUp(offset+size, slotSize)
	}
	blocks = roundUp(offset, blockSize) / blockSize
	for _, files := range []bool{false, true} {
		for _, n := range inodes {
			if n.is(unix.S_IFREG) == files && n.size > 0 && !n.inline {
				n.block = uint32(blocks)
				blocks += roundUp(n.size, blockSize) / blockSize
				if blocks > math.MaxUint32 {
					return 0, errors.New("the files take more than 16 TiB")
				}
			}
		}
	}
	return blocks, nil
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

func superblock(inodes []*inode, blocks int64) []byte {
	b := make([]byte, firstInodeAt-superblockAt)
	le.PutUint32(b[0:], magic)
	b[12] = blockBits
	le.PutUint16(b[14:], uint16(inodes[0].number))
	le.PutUint64(b[16:], uint64(len(inodes)))
	le.PutUint32(b[36:], uint32(blocks))
	return b
}

func (n *inode) header(serial int) []byte {
	b := make([]byte, inodeSize)
	format, where := uint16(formatExtended), n.block
	if n.inline {
		format |= layoutInline
	}
	if n.is(unix.S_IFCHR) || n.is(unix.S_IFBLK) {
		major, minor := unix.Major(n.device), unix.Minor(n.device)
		where = minor&0xff | major<<8 | minor&^0xff<<12
	}
	le.PutUint16(b[0:], format)
	if size := len(n.encodeXattrs()); size > 0 {
		le.PutUint16(b[2:], uint16((size-xattrHeaderSize)/4+1))
	}
	le.PutUint16(b[4:], uint16(n.mode))
	le.PutUint64(b[8:], uint64(n.size))
	le.PutUint32(b[16:], where)
	le.PutUint32(b[20:], uint32(serial))
	le.PutUint32(b[24:], n.uid)
	le.PutUint32(b[28:], n.gid)
	le.PutUint64(b[32:], uint64(n.mtime.Sec))
	le.PutUint32(b[40:], uint32(n.mtime.Nsec))
	le.PutUint32(b[44:], n.links)
	return b
}

func (n *inode) encodeXattrs() []byte {
	if len(n.xattrs) == 0 {
		return nil
	}
	b := make([]byte, xattrHeaderSize)
	for _, x := range n.xattrs {
		for i, prefix := range xattrPrefixes {
			// A value of just 64 KiB, which only some file systems hold, has no encoding.
			if rest, ok := strings.CutPrefix(x.name, prefix); ok && len(x.value) <= math.MaxUint16 {
				b = le.AppendUint16(append(b, byte(len(rest)), byte(i+1)), uint16(len(x.value)))
				b = append(append(b, rest...), x.value...)
				b = append(b, make([]byte, -len(b)&3)...)
			}
		}
	}
	if len(b) == xattrHeaderSize {
		return nil
	}
	return b
}

// content is that of a link or a directory. Each block of a directory has entries, and then their names.
func (n *inode) content() []byte {
	b := []byte(n.target)
	for rest := n.entries; len(rest) > 0; {
		b = append(b, make([]byte, -len(b)&(blockSize-1))...)
		count := 0
		for used := 0; count < len(rest) && used+entrySize+len(rest[count].name) <= blockSize; count++ {
			used += entrySize + len(rest[count].name)
		}
		nameAt := count * entrySize
		for _, e := range rest[:count] {
			b = le.AppendUint16(le.AppendUint64(b, e.node.number), uint16(nameAt))
			b = append(b, entryTypes[e.node.mode&unix.S_IFMT], 0)
			nameAt += len(e.name)
		}
		for _, e := range rest[:count] {
			b = append(b, e.name...)
		}
		rest = rest[count:]
	}
	return b
}

// imageWriter only goes forward. Its buffer keeps the first error of a write.
type imageWriter struct {
	ctx    context.Context
	out    *bufio.Writer
	offset int64
	buf    []byte
}

var zeros [blockSize]byte

// put writes zeros up to offset, which is less than a block away, and then data.
func (w *imageWriter) put(offset int64, data []byte) {
	_, _ = w.out.Write(zeros[:offset-w.offset])
	_, _ = w.out.Write(data)
	w.offset = offset + int64(len(data))
}

// copyFiles meets the files in the order in which place did.
func (w *imageWriter) copyFiles(dir *os.File, self *inode) error {
	for _, e := range self.entries {
		var err error
		switch n := e.node; {
		case n.is(unix.S_IFDIR) && e.name != "." && e.name != "..":
			err = within(int(dir.Fd()), e.name, func(dir *os.File) error { return w.copyFiles(dir, n) })
		case n.is(unix.S_IFREG) && n.size > 0 && !n.copied:
			n.copied = true
			err = w.copyFile(int(dir.Fd()), e.name, n)
		}
		if err != nil {
			return at(e.name, err)
		}
	}
	return nil
}

func (w *imageWriter) copyFile(dir int, name string, n *inode) error {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	w.put(int64(n.block)*blockSize, nil)
	for left := n.size; left > 0; {
		if err := w.ctx.Err(); err != nil {
			return err
		}
		got, err := unix.Read(fd, w.buf[:min(left, int64(len(w.buf)))])
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case got == 0:
			return fmt.Errorf("it has become shorter than %d bytes", n.size)
		}
		if _, err := w.out.Write(w.buf[:got]); err != nil {
			return err
		}
		left, w.offset = left-int64(got), w.offset+int64(got)
	}
	return nil
}
