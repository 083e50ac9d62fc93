// Package qmp is a client of QEMU's machine protocol. It bounds what it reads, since a guest may have
// taken QEMU over.
package qmp

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync"
	"time"
)

// MaxMessageBytes bounds one reply or event.
const MaxMessageBytes = 1 << 20

// ErrClosed says that QEMU has hung up or broken the protocol, or that Close was called.
var ErrClosed = errors.New("QEMU's monitor is closed")

// Args are a command's arguments.
type Args map[string]any

// Client is safe for concurrent use.
type Client struct {
	conn net.Conn
	// prefix tells this client's replies from any that were meant for an earlier client.
	prefix  string
	changed chan struct{}
	// err is set before done is closed.
	done chan struct{}
	err  error

	// sending is a lock that a caller can give up on. It guards greeted.
	sending chan struct{}
	greeted bool

	mu      sync.Mutex
	calls   int
	waiting map[string]chan<- message
}

type message struct {
	ID     string
	Event  string
	Return json.RawMessage
	Error  *struct{ Desc string }
}

// New takes over conn. It does not wait for QEMU, which need not be running yet.
func New(conn net.Conn) *Client {
	c := &Client{
		conn: conn, prefix: rand.Text()[:8], waiting: map[string]chan<- message{},
		changed: make(chan struct{}, 1), done: make(chan struct{}), sending: make(chan struct{}, 1),
	}
	go func() {
		defer close(c.done)
		c.err = fmt.Errorf("%w: %w", ErrClosed, c.read())
		_ = conn.Close()
	}()
	return c
}

func (c *Client) read() error {
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, MaxMessageBytes)
	for lines.Scan() {
		var m message
		if err := json.Unmarshal(lines.Bytes(), &m); err != nil {
			return err
		}
		if m.Event == "STOP" || m.Event == "RESUME" {
			select {
			case c.changed <- struct{}{}:
			default:
			}
		}
		c.mu.Lock()
		if reply, ok := c.waiting[m.ID]; ok {
			delete(c.waiting, m.ID)
			reply <- m
		}
		c.mu.Unlock()
	}
	if err := lines.Err(); err != nil {
		return err
	}
	return io.ErrUnexpectedEOF
}

// Changed has a value when the machine has stopped or resumed since the last was taken. QEMU tells of
// that only after the first Call.
func (c *Client) Changed() <-chan struct{} { return c.changed }

// Done is closed once no call can succeed.
func (c *Client) Done() <-chan struct{} { return c.done }

// Call runs a command, and decodes its result into result unless that is nil. A command that was given
// up on may still run, but before any later one.
func (c *Client) Call(ctx context.Context, command string, args Args, result any) error {
	if err := c.call(ctx, command, args, result); err != nil {
		return fmt.Errorf("%s: %w", command, err)
	}
	return nil
}

func (c *Client) call(ctx context.Context, command string, args Args, result any) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	reply := make(chan message, 1)
	c.mu.Lock()
	c.calls++
	id := c.prefix + strconv.Itoa(c.calls)
	c.waiting[id] = reply
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.waiting, id)
	}()

	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments Args   `json:"arguments,omitempty"`
		ID        string `json:"id"`
	}{command, args, id})
	if err == nil {
		err = c.send(ctx, request)
	}
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-c.done:
		if len(reply) == 0 {
			return c.err
		}
		return (<-reply).decode(result)
	case m := <-reply:
		return m.decode(result)
	}
}

func (m message) decode(result any) error {
	switch {
	case m.Error != nil:
		return fmt.Errorf("QEMU said %.300q", m.Error.Desc)
	case result == nil:
		return nil
	}
	return json.Unmarshal(m.Return, result)
}

// sendLimit is met only by a QEMU that has left a whole socket buffer of commands unread.
const sendLimit = time.Minute

func (c *Client) send(ctx context.Context, request []byte) error {
	select {
	case c.sending <- struct{}{}:
		defer func() { <-c.sending }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if !c.greeted {
		request, c.greeted = append([]byte(`{"execute":"qmp_capabilities"}`), request...), true
	}
	err := c.conn.SetWriteDeadline(time.Now().Add(sendLimit))
	if err == nil {
		_, err = c.conn.Write(append(request, '\n'))
	}
	if err != nil {
		_ = c.conn.Close() // Half a command would garble the next.
		return fmt.Errorf("%w: %w", ErrClosed, err)
	}
	return nil
}

// Close hangs up, and does nothing to QEMU.
func (c *Client) Close() {
	_ = c.conn.Close()
	<-c.done
}
