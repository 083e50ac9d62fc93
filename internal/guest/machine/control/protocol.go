// Package control is what a host and a microVM's init agree on: the machine's devices, the kernel's
// command line, and the calls that go over the control port.
//
// The port is a byte stream with no end and no reset. A snapshot, a cancelled call or a new driver may
// leave half of a message in it, so every call finds its own place: a request is one line with a
// checksum, and a reply begins with the request's nonce. The host believes nothing that it reads.
package control

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strconv"
	"strings"
)

// The names of the virtio-serial ports.
const (
	PortAgent   = "agent"
	PortControl = "control"
	PortShare   = "share"
)

// WritableDisk is the serial number of the ext4 disk that takes the guest's changes.
const WritableDisk = "writable"

// LayerDisk is the serial number of a read-only EROFS disk, the lowest being 0. Its directories 0, 1
// and so on are layers, lowest first.
func LayerDisk(i int) string { return "layers" + strconv.Itoa(i) }

// CommandLine is what the kernel needs on any host.
const CommandLine = "console=ttyS0 quiet loglevel=1" +
	// An oops, a panic and a reboot all reset the machine at once.
	" oops=panic panic=-1 reboot=t" +
	// These take time and memory, and are of no use to a sandbox.
	" audit=0 cryptomgr.notests initcall_blacklist=tracer_init_tracefs swiotlb=noforce lsm=landlock" +
	// A page that the guest writes to is one that its copies no longer share.
	" init_on_alloc=0 transparent_hugepage=never"

// Where init finds things in the initramfs.
const (
	InitPath  = "/init"
	AgentPath = "/agent"
	// ModulesDir holds kernel modules, which are loaded in the order of their names.
	ModulesDir = "/modules"
)

// MinMemoryMB is the least Config.MemoryMB.
const MinMemoryMB = 64

// RAM is how many megabytes a machine needs so that its commands can have memoryMB. The rest is for the
// kernel, its tables, init and the agent. The guest's MemTotal counts about 60 MB of that.
func RAM(memoryMB int) int { return (memoryMB + memoryMB/32 + 98) &^ 1 }

// Config describes the sandbox that init is to start.
type Config struct {
	MemoryMB  int `json:"memory_mb"`
	Processes int `json:"processes"`
	// LayerDisks counts the disks that LayerDisk names.
	LayerDisks int     `json:"layer_disks"`
	Mounts     []Mount `json:"mounts,omitempty"`
}

// Mount is a directory that the host serves on PortShare, where it is known by its place in
// Config.Mounts. A mount must come after one that it lies in.
type Mount struct {
	Target   string `json:"target"`
	ReadOnly bool   `json:"read_only,omitempty"`
}

// StopPrefix begins the line that init writes to the console before it stops the machine.
const StopPrefix = "paddock-init: stopping: "

const panicMark = "Kernel panic - not syncing: "

// StopReason finds, in the end of a console's output, why the machine stopped: what init said, or the
// reason for a kernel panic. The result is one short line of printable text.
func StopReason(console []byte) (line string, ok bool) {
	at, mark, prefix := bytes.LastIndex(console, []byte(StopPrefix)), StopPrefix, ""
	if i := bytes.LastIndex(console, []byte(panicMark)); i > at {
		at, mark, prefix = i, panicMark, "the guest's kernel panicked: "
	}
	if at < 0 {
		return "", false
	}
	rest, _, _ := bytes.Cut(console[at+len(mark):], []byte("\n"))
	line = strings.TrimSpace(prefix + printable(rest))
	return line, line != ""
}

// printable makes a guest's text fit for a log or an error.
func printable(text []byte) string {
	const limit = 512
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if !strconv.IsPrint(r) {
			return ' '
		}
		return r
	}, strings.ToValidUTF8(string(text[:min(len(text), limit)]), "?")))
}

// ErrProtocol means that the guest sent something malformed or past a bound.
var ErrProtocol = errors.New("the guest broke the control protocol")

// ErrBroken means that the control port failed or was closed, as it is when the machine has stopped.
var ErrBroken = errors.New("the control port is closed")

// Refusal is init's answer to a call that it could not carry out. Its text is the guest's, made printable.
type Refusal struct{ Message string }

func (r *Refusal) Error() string { return r.Message }

// op names a call. A sandbox outlives the driver that made it, so an op never changes its meaning:
// add another, and expect a refusal from an older init.
type op byte

const (
	opPing     op = 1
	opStart    op = 2 // Config as JSON
	opFreeze   op = 3
	opRefresh  op = 4 // the time in Unix nanoseconds, and a seed
	opUnfreeze op = 5
	opDiff     op = 6 // begins a diff, and gives up any before it
	opRead     op = 7 // returns more of the diff, and nothing at its end
	opChanges  op = 8 // begins a diff that is only a list, as package changes encodes it
)

// A request is a newline, then in hex a nonce, an op, a payload and a checksum, then a newline.
// A reply is the nonce, a status, the payload's length and the payload.
const (
	nonceSize = 16
	seedSize  = 32

	statusDone    = 0
	statusRefused = 1

	maxRequest = 32 << 10
	maxLine    = 2*(nonceSize+1+maxRequest+crc32.Size) + 1
	maxReply   = 256 << 10
	// maxStale is well above what abandoned calls can leave in the stream.
	maxStale = 8 << 20
)

type request struct {
	nonce   []byte
	op      op
	payload []byte
}

func (r request) encode() []byte {
	body := append(append(bytes.Clone(r.nonce), byte(r.op)), r.payload...)
	body = binary.BigEndian.AppendUint32(body, crc32.ChecksumIEEE(body))
	return append(hex.AppendEncode([]byte{'\n'}, body), '\n')
}

// readRequest passes over all that is not a whole request. in must be able to hold maxLine.
func readRequest(in *bufio.Reader) (request, error) {
	for {
		line, err := in.ReadSlice('\n')
		if errors.Is(err, bufio.ErrBufferFull) {
			continue
		} else if err != nil {
			return request{}, err
		}
		body, err := hex.AppendDecode(nil, line[:len(line)-1])
		end := len(body) - crc32.Size
		if err == nil && end > nonceSize && crc32.ChecksumIEEE(body[:end]) == binary.BigEndian.Uint32(body[end:]) {
			return request{nonce: body[:nonceSize], op: op(body[nonceSize]), payload: body[nonceSize+1 : end]}, nil
		}
	}
}

func encodeReply(nonce []byte, status byte, payload []byte) []byte {
	reply := append(bytes.Clone(nonce), status)
	return append(binary.BigEndian.AppendUint32(reply, uint32(len(payload))), payload...)
}

// readReply passes over all that comes before the nonce.
func readReply(in *bufio.Reader, nonce []byte) ([]byte, error) {
	for skipped := 0; ; {
		if _, err := in.Peek(nonceSize); err != nil {
			return nil, err
		}
		seen, _ := in.Peek(in.Buffered())
		if at := bytes.Index(seen, nonce); at >= 0 {
			_, _ = in.Discard(at + nonceSize)
			break
		}
		n, _ := in.Discard(len(seen) - nonceSize + 1)
		skipped += n
		if skipped > maxStale {
			return nil, fmt.Errorf("%w: no reply within %d bytes", ErrProtocol, maxStale)
		}
	}
	var header [5]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return nil, err
	}
	status, size := header[0], binary.BigEndian.Uint32(header[1:])
	if status > statusRefused || size > maxReply {
		return nil, fmt.Errorf("%w: a reply of %d bytes with status %d", ErrProtocol, size, status)
	}
	payload := make([]byte, size)
	if _, err := io.ReadFull(in, payload); err != nil {
		return nil, err
	}
	if status == statusRefused {
		return nil, &Refusal{Message: printable(payload)}
	}
	return payload, nil
}
