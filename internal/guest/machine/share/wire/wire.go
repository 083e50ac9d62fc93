// Package wire is the protocol by which a microVM reaches directories of its host.
//
// A request names its file by a mount's index and a path, and the host remembers nothing between
// requests. So any host can answer the next one: a restarted driver, or that of a restored copy.
// The guest opens streams of a channel, and on each sends one request at a time.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/paddock-rl/paddock/internal/guest/channel"
)

const (
	// Version is the channel's version. Sandboxes outlive drivers, so a host must go on serving old ones.
	Version = 1
	// MaxStreams is how many requests a guest may have under way.
	MaxStreams = 8
	// MaxPath bounds a path and a link's text.
	MaxPath = 4095
	// MaxData bounds the data of a request or a reply.
	MaxData = 256 << 10
)

// Op is what a request asks for. The comments name the fields that it uses besides Mount and Path.
type Op uint8

// The operations. Those that make or change a file reply with its Attr, as Stat does.
const (
	Stat     Op = iota + 1
	Change      // Set, and the fields of Attr that it names
	Make        // Attr's Mode, UID and GID; Data is the text of a symbolic link
	Link        // Data is the new path
	Rename      // Data is the new path; NoReplace
	Remove      // Attr.Mode's type, which is a directory or not
	ReadLink    // replies with Data
	Read        // Offset, Size; replies with Data
	Write       // Offset, Data
	List        // Offset; replies with entries in Data, none at the end, and the Next offset
	Sync
	Space // replies with a Usage in Data
)

// Fields names parts of an Attr.
type Fields uint8

// The fields that Change can set.
const (
	SetMode Fields = 1 << iota
	SetUID
	SetGID
	SetSize
	SetAtime
	SetMtime
)

// Now as a Time's Nanos stands for the host's present time.
const Now = 1<<30 - 1

// Time is a moment since 1970.
type Time struct {
	Seconds int64
	Nanos   uint32
}

// Attr is what stat(2) says of a file.
type Attr struct {
	Inode, Size, Blocks   uint64
	Atime, Mtime, Ctime   Time
	Mode, Links, UID, GID uint32
}

// Usage is what statfs(2) says of a mount.
type Usage struct {
	Blocks, FreeBlocks, AvailableBlocks, Files, FreeFiles uint64
	BlockSize, MaxName                                    uint32
}

// Args is the part of a request that has a fixed size.
type Args struct {
	Op Op
	// Again says that an earlier host may have done this and not lived to reply.
	Again     bool
	NoReplace bool
	Set       Fields
	Mount     uint32
	Size      uint32
	Offset    int64
	Attr      Attr
}

// Request is one call of the guest.
type Request struct {
	Args
	// Path is relative to the mount and has no symbolic link in it. It is "." for the mount's top.
	Path string
	Data []byte
}

// Result is the part of a reply that has a fixed size.
type Result struct {
	Errno uint32
	Next  int64
	Attr  Attr
}

// Reply is the host's answer.
type Reply struct {
	Result
	Data []byte
}

// Codec sends and receives the messages of one stream, through buffers that it uses again.
type Codec struct {
	Stream  io.ReadWriter
	in, out []byte
}

// A message is the lengths of its path and its data, its fixed part, the path and the data.
const lengthsSize = 8

var (
	order      = binary.LittleEndian
	argsSize   = binary.Size(Args{})
	resultSize = binary.Size(Result{})
)

// WriteRequest sends a request.
func (c *Codec) WriteRequest(r *Request) error { return c.write(&r.Args, r.Path, r.Data) }

// WriteReply sends a reply.
func (c *Codec) WriteReply(r *Reply) error { return c.write(&r.Result, "", r.Data) }

// ReadRequest returns the next request, whose Data is valid until the next read.
func (c *Codec) ReadRequest() (r Request, err error) {
	r.Path, r.Data, err = c.read(&r.Args, argsSize)
	return r, err
}

// ReadReply returns the next reply, whose Data is valid until the next read.
func (c *Codec) ReadReply() (r Reply, err error) {
	_, r.Data, err = c.read(&r.Result, resultSize)
	return r, err
}

func (c *Codec) write(fixed any, path string, data []byte) (err error) {
	c.out = order.AppendUint32(order.AppendUint32(c.out[:0], uint32(len(path))), uint32(len(data)))
	if c.out, err = binary.Append(c.out, order, fixed); err != nil {
		return err
	}
	c.out = append(append(c.out, path...), data...)
	_, err = c.Stream.Write(c.out)
	return err
}

func (c *Codec) read(fixed any, fixedSize int) (path string, data []byte, err error) {
	head, err := c.next(lengthsSize + fixedSize)
	if err != nil {
		return "", nil, err
	}
	pathSize, dataSize := order.Uint32(head), order.Uint32(head[4:])
	if pathSize > MaxPath || dataSize > MaxData {
		return "", nil, fmt.Errorf("%w: a path of %d bytes with %d of data", channel.ErrProtocol, pathSize, dataSize)
	}
	if _, err := binary.Decode(head[lengthsSize:], order, fixed); err != nil {
		return "", nil, err
	}
	body, err := c.next(int(pathSize + dataSize))
	if err != nil {
		return "", nil, err
	}
	return string(body[:pathSize]), body[pathSize:], nil
}

func (c *Codec) next(n int) ([]byte, error) {
	if cap(c.in) < n {
		c.in = make([]byte, n)
	}
	_, err := io.ReadFull(c.Stream, c.in[:n])
	return c.in[:n], err
}

// Entry is a name in a directory.
type Entry struct {
	Inode uint64
	// Type is a DT_ constant of readdir(3).
	Type uint8
	Name string
}

// An entry is its inode, its type, its name and a zero byte.
const nameAt = 9

// AppendEntry adds an entry to the data of a reply to List.
func AppendEntry(data []byte, e Entry) []byte {
	data = append(order.AppendUint64(data, e.Inode), e.Type)
	return append(append(data, e.Name...), 0)
}

// ParseEntries appends the entries in data to list.
func ParseEntries(list []Entry, data []byte) ([]Entry, error) {
	for len(data) > 0 {
		name, rest, ended := bytes.Cut(data[min(nameAt, len(data)):], []byte{0})
		if !ended {
			return nil, errors.New("a directory's entry is cut short")
		}
		list = append(list, Entry{Inode: order.Uint64(data), Type: data[nameAt-1], Name: string(name)})
		data = rest
	}
	return list, nil
}

// AppendUsage makes the data of a reply to Space.
func AppendUsage(data []byte, u Usage) ([]byte, error) { return binary.Append(data, order, u) }

// ParseUsage undoes AppendUsage.
func ParseUsage(data []byte) (u Usage, err error) {
	_, err = binary.Decode(data, order, &u)
	return u, err
}
