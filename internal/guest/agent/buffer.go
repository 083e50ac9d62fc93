package agent

import "github.com/paddock-rl/paddock/internal/guest/internal/wire"

// A block is what one message of output carries.
const blockSize = wire.MaxData

// tail holds the end of a stream by offset. Its memory grows with what it holds, a block at a time.
type tail struct {
	blocks     [][]byte // all but the last are full
	base       int64    // the offset of blocks[0]
	start, end int64
	spare      []byte
}

func (t *tail) append(p []byte) {
	t.end += int64(len(p))
	for len(p) > 0 {
		last := len(t.blocks) - 1
		if last < 0 || len(t.blocks[last]) == blockSize {
			if t.spare == nil && last >= 0 {
				t.spare = make([]byte, 0, blockSize)
			}
			t.blocks, t.spare = append(t.blocks, t.spare), nil
			last++
		}
		n := min(len(p), blockSize-len(t.blocks[last]))
		t.blocks[last], p = append(t.blocks[last], p[:n]...), p[n:]
	}
}

// dropBefore forgets what comes before offset.
func (t *tail) dropBefore(offset int64) {
	t.start = min(max(t.start, offset), t.end)
	for t.start-t.base >= blockSize {
		t.spare, t.blocks[0] = t.blocks[0][:0], nil
		t.blocks = t.blocks[1:]
		t.base += blockSize
	}
}

// at returns some bytes from an offset that is held, up to the end of their block.
func (t *tail) at(offset int64) []byte {
	offset -= t.base
	return t.blocks[offset/blockSize][offset%blockSize:]
}

// maxUnsent is how far a command with backpressure may run ahead of its reader.
const maxUnsent = 1 << 20

// buffer keeps what is wanted of one stream of a command: a head and a tail for Run, and only a tail
// for Start.
type buffer struct {
	head, tail           tail // the tail's offsets count from the end of the head
	headLimit, tailLimit int64
	backpressure         bool
	sent                 int64 // the furthest offset that any reader was given
	slack                int64 // how far the writer may go beyond maxUnsent
}

func (b *buffer) write(p []byte) {
	n := min(int64(len(p)), b.headLimit-b.head.end)
	b.head.append(p[:n])
	b.tail.append(p[n:])
	keepFrom := b.tail.end - b.tailLimit
	if b.backpressure {
		keepFrom = min(keepFrom, b.sent)
	}
	b.tail.dropBefore(keepFrom)
}

// full reports whether the writer should wait for a reader.
func (b *buffer) full() bool { return b.backpressure && b.tail.end-b.sent >= maxUnsent+b.slack }

func (b *buffer) size() int64 { return b.head.end + b.tail.end }

func (b *buffer) held() int64 { return b.size() - b.tail.start }

// next returns the first bytes that are held at or after offset, and where they start.
func (b *buffer) next(offset int64) (int64, []byte) {
	if offset < b.head.end {
		return offset, b.head.at(offset)
	}
	offset = max(offset, b.head.end+b.tail.start)
	if offset >= b.size() {
		return offset, nil
	}
	return offset, b.tail.at(offset - b.head.end)
}

// ends passes each the start and the end of the stream, at most limit bytes in all, and reports
// whether that left anything out.
func (b *buffer) ends(limit int64, each func(offset int64, data []byte) error) (truncated bool, err error) {
	limit = min(limit, b.held())
	headEnd := min(limit/2, b.head.end)
	for _, span := range [][2]int64{{0, headEnd}, {b.size() - (limit - headEnd), b.size()}} {
		for offset := span[0]; offset < span[1]; {
			at, data := b.next(offset)
			data = data[:min(int64(len(data)), span[1]-at)]
			if err := each(at, data); err != nil {
				return false, err
			}
			offset = at + int64(len(data))
		}
	}
	return limit < b.size(), nil
}
