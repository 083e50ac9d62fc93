package channel

import (
	"context"
	"io"
	"sync"
)

const (
	batchSize = 4 * maxFrame
	// maxBatches is how many batches may be queued before streams wait to write.
	maxBatches = 2
	// maxControl is how many frames without data may be queued while the peer goes on sending.
	maxControl = 1 << 16
)

var batches = sync.Pool{New: func() any { return new(batch) }}

// batch is frames for one write.
type batch struct {
	frames  []byte
	control int
}

// outbox queues frames for the byte stream. Adding one never blocks, so a peer that has stopped
// reading holds up nobody but callers of waitForRoom, who can give up.
type outbox struct {
	tag    uint64
	opened chan struct{}
	filled chan struct{}

	mu      sync.Mutex
	queue   []*batch
	control int           // frames without data in queue
	taken   chan struct{} // if not nil, is closed when a batch leaves the queue
}

func newOutbox(tag uint64) *outbox {
	return &outbox{tag: tag, opened: make(chan struct{}), filled: make(chan struct{}, 1)}
}

// open lets run begin to write.
func (o *outbox) open() { close(o.opened) }

func (o *outbox) add(head muxHeader, body []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if n := len(o.queue); n == 0 || len(o.queue[n-1].frames)+headerSize+len(head)+len(body) > batchSize {
		o.queue = append(o.queue, batches.Get().(*batch))
	}
	last := o.queue[len(o.queue)-1]
	last.frames = appendFrame(last.frames, o.tag, head[:], body)
	if len(body) == 0 {
		last.control++
		o.control++
	}
	select {
	case o.filled <- struct{}{}:
	default:
	}
}

func (o *outbox) flooded() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.control > maxControl
}

func (o *outbox) waitForRoom(ctx context.Context) error {
	for ctx.Err() == nil {
		o.mu.Lock()
		if len(o.queue) < maxBatches {
			o.mu.Unlock()
			return nil
		}
		if o.taken == nil {
			o.taken = make(chan struct{})
		}
		taken := o.taken
		o.mu.Unlock()
		select {
		case <-taken:
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

func (o *outbox) take() *batch {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.queue) == 0 {
		return nil
	}
	first := o.queue[0]
	o.queue[0], o.queue = nil, o.queue[1:]
	o.control -= first.control
	if o.taken != nil {
		close(o.taken)
		o.taken = nil
	}
	return first
}

// run writes batches to w until ctx is done or a write fails.
func (o *outbox) run(ctx context.Context, w io.Writer) error {
	select {
	case <-o.opened:
	case <-ctx.Done():
	}
	for ctx.Err() == nil {
		b := o.take()
		if b == nil {
			select {
			case <-o.filled:
			case <-ctx.Done():
			}
			continue
		}
		if _, err := w.Write(b.frames); err != nil {
			return err
		}
		*b = batch{frames: b.frames[:0]}
		batches.Put(b)
	}
	return nil
}
