package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// maxPipe is the most that a pipe can hold.
const maxPipe = 1 << 20

var readBuffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// command is a program that was asked for, from its start until it is forgotten.
type command struct {
	// These are set before the table shows the command to anyone.
	id         string
	tag        tag
	before     reading
	pid        int
	argv       []string // as listed
	background bool     // begun by Start
	service    bool
	transient  bool
	note       string
	shell      *shell // the session that it runs in, if any
	stdio      stdio
	done       chan struct{} // closed by finish; exit and the buffers' contents are then final

	// The table's lock guards these, which are final once the command has finished.
	timeLeft time.Duration // what remains of its Timeout, and zero without one
	exited   bool          // its first process or its script has ended, and only children hold it up
	cutShort bool          // it was finished while a child that held its output was at work
	// These are for guest.Result.
	victims      []string
	sessionEnded bool

	// feeding is held by the one writer of stdin.
	feeding chan struct{}

	mu      sync.Mutex
	buffers [2]buffer
	exit    guest.Exit
	changed chan struct{} // if not nil, is closed when a buffer is written or read
	readers int
	wasRead bool
	unread  *time.Timer // is set if the command is transient
}

func newCommand(spec guest.Command, background bool) *command {
	c := &command{
		id:         spec.ID,
		background: background,
		service:    background && spec.Service,
		transient:  background && spec.Transient,
		note:       cutText(spec.Note, guest.MaxNote),
		done:       make(chan struct{}),
		feeding:    make(chan struct{}, 1),
	}
	limit := int64(spec.MaxOutput)
	b := buffer{headLimit: limit / 2, tailLimit: limit - limit/2}
	if background {
		b = buffer{tailLimit: limit, backpressure: spec.Backpressure || spec.Transient}
	}
	c.buffers = [2]buffer{b, b}
	return c
}

// list notes as much of argv as Processes shows.
func (c *command) list(argv []string) {
	room := guest.MaxListedArgv
	for _, arg := range argv {
		if room <= 0 {
			break
		}
		arg = cutText(arg, room-1)
		c.argv = append(c.argv, arg)
		room -= len(arg) + 1
	}
}

// cutText copies at most limit bytes of s, in whole characters: JSON would make a part of one longer.
func cutText(s string, limit int) string {
	return strings.Clone(strings.ToValidUTF8(s[:min(len(s), limit)], ""))
}

func (c *command) finished() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// attach begins to collect the command's output and to give it stdin.
func (c *command) attach(stdin []byte, keepOpen bool) {
	for i, source := range c.stdio.outputs {
		if source != nil {
			go c.collect(source, &c.buffers[i])
		}
	}
	if c.stdio.input == nil {
		return
	}
	c.feeding <- struct{}{}
	go func() {
		defer func() { <-c.feeding }()
		if len(stdin) > 0 {
			_, _ = c.stdio.input.Write(stdin) // the command need not read it
		}
		if !keepOpen {
			_ = c.stdio.input.Close()
		}
	}()
}

// collect reads source until its last writer has gone. Once the command has finished it discards
// what it reads, so that the command's children can go on writing.
func (c *command) collect(source *os.File, into *buffer) {
	defer source.Close()
	raw, err := source.SyscallConn()
	for open := true; open && err == nil; {
		err = raw.Read(func(fd uintptr) bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			for into.full() && !c.finished() {
				c.awaitChange(context.Background())
			}
			n, err := c.readOnce(fd, into)
			open = n > 0
			return !errors.Is(err, syscall.EAGAIN)
		})
		// The agent has one thread for Go code, which a stream without pauses must not keep.
		runtime.Gosched()
	}
}

// readOnce needs c.mu, so that no output is between the pipe and the buffer when finish looks.
func (c *command) readOnce(fd uintptr, into *buffer) (int, error) {
	buf := readBuffers.Get().(*[64 << 10]byte)
	defer readBuffers.Put(buf)
	n, err := syscall.Read(int(fd), buf[:])
	for errors.Is(err, syscall.EINTR) {
		n, err = syscall.Read(int(fd), buf[:])
	}
	if n > 0 && !c.finished() {
		into.write(buf[:n])
		c.announce()
	}
	return n, err
}

// announce needs c.mu.
func (c *command) announce() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

// awaitChange needs c.mu, and lets go of it while it waits.
func (c *command) awaitChange(ctx context.Context) {
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	changed := c.changed
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-changed:
	case <-c.done:
	case <-ctx.Done():
	}
}

// finish records the exit of the first process. All that it wrote is in the pipes by now, so there is
// no need to wait for their end, which its children may put off for ever.
func (c *command) finish(code, signal int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, source := range c.stdio.outputs {
		if source == nil {
			continue
		}
		if raw, err := source.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { // fails if collect has already seen the end
				for total, n := 0, 1; n > 0 && total < maxPipe; total += n {
					n, _ = c.readOnce(fd, &c.buffers[i])
				}
			})
		}
	}
	c.exit.Code, c.exit.Signal = code, signal
	close(c.done)
	c.stdio.endInput()
}

// fail finishes a command that could not be started.
func (c *command) fail(err error, merged bool) {
	into := &c.buffers[1]
	if merged {
		into = &c.buffers[0]
	}
	into.write(fmt.Appendf(nil, "paddock: %v\n", err))
	c.finish(startFailureCode(err), 0)
}

// flag changes the exit of a command that has not finished yet.
func (c *command) flag(change func(*guest.Exit)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.finished() {
		change(&c.exit)
	}
}

func (c *command) describe() guest.Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	written := wiretypes.Offsets{Stdout: c.buffers[0].size(), Stderr: c.buffers[1].size()}
	p := guest.Status{ID: c.id, PID: c.pid, Argv: c.argv, Note: c.note, Written: written}
	if c.finished() {
		p.Exit = &c.exit
	}
	return p
}

// abandon lets a forgotten command run on, since no reader can come to relieve its backpressure.
// It returns how much output the command holds.
func (c *command) abandon() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.buffers[0].backpressure, c.buffers[1].backpressure = false, false
	c.announce()
	return c.buffers[0].held() + c.buffers[1].held()
}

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
