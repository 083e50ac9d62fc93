package snapshot

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Each chunk costs round trips, and each change costs the chunk around it. These sizes balance the
// two. With others, new snapshots would share nothing with those already stored.
const (
	pageBytes     = 4 << 10
	minChunkBytes = 128 << 10
	maxChunkBytes = 2 << 20
	// One page in boundaryOdds ends a chunk, so the mean is about 512 KiB.
	boundaryOdds = 97
	// A run of gapBytes zeros ends a chunk too. Shorter runs are left to compression.
	gapBytes  = 128 << 10
	readBytes = 128 << 10
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	zeroPage   [pageBytes]byte
)

func isZero(page []byte) bool { return bytes.Equal(page, zeroPage[:len(page)]) }

// chunker cuts a file after pages that it picks by their content. A runtime writes only the pages in
// use, so one more page moves all that follow, and cuts at fixed offsets would then all differ.
// Holes and written zeros give the same chunks.
type chunker struct {
	file   *os.File
	in     *bufio.Reader
	offset int64 // of in; a multiple of pageBytes until the end
	size   int64
}

func newChunker(f *os.File, size int64) *chunker {
	return &chunker{file: f, in: bufio.NewReaderSize(io.NewSectionReader(f, 0, size), readBytes), size: size}
}

// next reads the next chunk into buf. Neither its first nor its last page is zero.
// It is empty at the end of the file.
func (c *chunker) next(ctx context.Context, buf *buffer) (offset int64, data []byte, err error) {
	length, used := 0, 0 // used leaves out the zero pages at the end
	for c.offset < c.size && length < maxChunkBytes && length-used < gapBytes {
		if length == 0 {
			if err := ctx.Err(); err != nil {
				return 0, nil, err
			}
			offset = c.offset
		}
		page := buf[length:][:min(pageBytes, c.size-c.offset)]
		if _, err := io.ReadFull(c.in, page); err != nil {
			return 0, nil, err
		}
		c.offset += int64(len(page))
		zero := isZero(page)
		if zero && length == 0 {
			c.skipHole()
			continue
		}
		length += len(page)
		if zero {
			continue
		}
		used = length
		if length >= minChunkBytes && crc32.Checksum(page, castagnoli)%boundaryOdds == 0 {
			break
		}
	}
	return offset, buf[:used], nil
}

// skipHole only saves time, so it does nothing where the file system cannot tell where data lies.
func (c *chunker) skipHole() {
	if c.in.Buffered() > 0 {
		return
	}
	data, err := c.file.Seek(c.offset, unix.SEEK_DATA)
	switch {
	case errors.Is(err, unix.ENXIO):
		c.offset = c.size
	case err == nil && data-c.offset >= pageBytes:
		c.offset = data - data%pageBytes
		c.in.Reset(io.NewSectionReader(c.file, c.offset, c.size-c.offset))
	}
}
