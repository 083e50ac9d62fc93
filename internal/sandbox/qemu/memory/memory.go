// Package memory saves and loads a guest's RAM, from outside the process that has it.
//
// A saved RAM is a base, which is a sparse file that never changes, and the pages that differ from it.
// A guest maps its base copy-on-write, so the kernel knows which pages those are. While they are few,
// a snapshot is those pages and a link to the same base, and a whole family of forks shares one. Each
// copy holds the changed pages for itself, so once they are many they go into a new base instead.
package memory

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"math/bits"
	"os"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/sparse"
)

const (
	pageBytes = 4 << 10
	// stepPages is how many pages are moved by one system call.
	stepPages = 256
)

// RAM is a guest's memory in the address space of another process.
type RAM struct {
	mem, pagemap *os.File
	address      int64
	pages        int
}

// Open needs the right to trace the process. The handle stays with that process if its pid is reused.
func Open(pid int, address uint64, size int64) (*RAM, error) {
	if address%pageBytes != 0 || size%pageBytes != 0 || size <= 0 || address >= 1<<62 {
		return nil, fmt.Errorf("%d bytes at %#x are not whole pages of a process", size, address)
	}
	mem, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return nil, errors.Join(err, mem.Close())
	}
	return &RAM{mem: mem, pagemap: pagemap, address: int64(address), pages: int(size / pageBytes)}, nil
}

// Close lets go of the process.
func (r *RAM) Close() { _, _ = r.mem.Close(), r.pagemap.Close() }

// Dirty returns the pages that the process has for itself, and does not share with a file.
func (r *RAM) Dirty() (Pages, error) {
	const (
		entryBytes = 8
		present    = 1 << 63
		swapped    = 1 << 62 // Also a page that the kernel is moving.
		ofFile     = 1 << 61
	)
	dirty := newPages(r.pages)
	buf := make([]byte, 128<<10)
	for first := 0; first < r.pages; first += len(buf) / entryBytes {
		entries := buf[:min(len(buf), (r.pages-first)*entryBytes)]
		if _, err := r.pagemap.ReadAt(entries, (r.address/pageBytes+int64(first))*entryBytes); err != nil {
			return nil, fmt.Errorf("find the guest's changed pages: %w", err)
		}
		for i := range len(entries) / entryBytes {
			if entry := binary.NativeEndian.Uint64(entries[i*entryBytes:]); entry&(present|swapped) != 0 && entry&ofFile == 0 {
				dirty.add(first + i)
			}
		}
	}
	return dirty, nil
}

// each calls visit for every run of the pages, in steps, with a buffer of the run's size.
func (r *RAM) each(ctx context.Context, pages Pages, visit func(offset int64, buf []byte) error) error {
	buf := make([]byte, stepPages*pageBytes)
	for first, end := range pages.runs(0, r.pages, true) {
		for ; first < end; first += stepPages {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := visit(int64(first)*pageBytes, buf[:min(end-first, stepPages)*pageBytes]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *RAM) read(ctx context.Context, pages Pages, take func(offset int64, data []byte) error) error {
	return r.each(ctx, pages, func(offset int64, buf []byte) error {
		if _, err := r.mem.ReadAt(buf, r.address+offset); err != nil {
			return fmt.Errorf("read the guest's memory: %w", err)
		}
		return take(offset, buf)
	})
}

// SaveChanges writes a bitmap of the pages, and then their contents. The guest must be stopped.
func (r *RAM) SaveChanges(ctx context.Context, w io.Writer, dirty Pages) error {
	out := bufio.NewWriterSize(w, stepPages*pageBytes)
	if _, err := out.Write(dirty); err != nil {
		return err
	}
	err := r.read(ctx, dirty, func(_ int64, data []byte) error {
		_, err := out.Write(data)
		return err
	})
	if err != nil {
		return err
	}
	return out.Flush()
}

// LoadChanges undoes SaveChanges, in a guest that maps the same base and has not begun to run.
func (r *RAM) LoadChanges(ctx context.Context, from io.Reader) error {
	in := bufio.NewReaderSize(from, stepPages*pageBytes)
	dirty := newPages(r.pages)
	_, err := io.ReadFull(in, dirty)
	if err == nil {
		err = r.each(ctx, dirty, func(offset int64, buf []byte) error {
			_, err := io.ReadFull(in, buf)
			if err == nil {
				_, err = r.mem.WriteAt(buf, r.address+offset)
			}
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("load the changed pages: %w", err)
	}
	if _, err := in.ReadByte(); !errors.Is(err, io.EOF) {
		return errors.New("load the changed pages: there are more than their map says")
	}
	return nil
}

var zeroPage [pageBytes]byte

// BeginBase writes the pages to their places in the empty file base, and leaves holes for zeros. The
// guest must be stopped. If it maps a base, FinishBase must follow.
func (r *RAM) BeginBase(ctx context.Context, base *os.File, dirty Pages) error {
	if err := base.Truncate(int64(r.pages) * pageBytes); err != nil {
		return err
	}
	return r.read(ctx, dirty, func(offset int64, data []byte) error {
		for start := 0; start < len(data); {
			end := start
			for end < len(data) && !bytes.Equal(data[end:end+pageBytes], zeroPage[:]) {
				end += pageBytes
			}
			if _, err := base.WriteAt(data[start:end], offset+int64(start)); err != nil {
				return err
			}
			start = end + pageBytes
		}
		return nil
	})
}

// FinishBase takes all other pages from the old base. The guest may be running.
func (r *RAM) FinishBase(ctx context.Context, base, old *os.File, dirty Pages) error {
	return sparse.Extents(old, int64(r.pages)*pageBytes, func(start, end int64) error {
		for first, end := range dirty.runs(int(start/pageBytes), int((end+pageBytes-1)/pageBytes), false) {
			if err := sparse.CopyRange(ctx, base, old, int64(first)*pageBytes, int64(end)*pageBytes); err != nil {
				return err
			}
		}
		return nil
	})
}

// Pages is a set of page numbers, as a bitmap with the lowest bit first.
type Pages []byte

// newPages rounds the bitmap up to whole pages, so that those which follow it in a file are aligned.
func newPages(n int) Pages {
	const perPage = 8 * pageBytes
	return make(Pages, (n+perPage-1)/perPage*pageBytes)
}

func (p Pages) add(page int)      { p[page/8] |= 1 << (page % 8) }
func (p Pages) has(page int) bool { return p[page/8]&(1<<(page%8)) != 0 }

// Bytes is the size of the pages in the set.
func (p Pages) Bytes() (n int64) {
	for _, b := range p {
		n += int64(bits.OnesCount8(b)) * pageBytes
	}
	return n
}

// runs yields the start and end of each run in [from, to) that is in the set, or that is not.
func (p Pages) runs(from, to int, in bool) iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for start := from; start < to; start++ {
			end := start
			for end < to && p.has(end) == in {
				end++
			}
			if end > start && !yield(start, end) {
				return
			}
			start = end
		}
	}
}
