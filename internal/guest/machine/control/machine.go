// Package control is what a host and a microVM's init agree on: the machine's devices, the kernel's
// command line, and the calls that go over the control port.
//
// The port is a byte stream with no end and no reset. A snapshot, a cancelled call or a new driver may
// leave half of a message in it, so every call finds its own place: a request is one line with a
// checksum, and a reply begins with the request's nonce. The host believes nothing that it reads.
package control

import (
	"bytes"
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

// Farewell begins the line that init writes to the console before it stops the machine.
const Farewell = "paddock-init: stopping: "

const panicMark = "Kernel panic - not syncing: "

// LastWords finds, in the end of a console's output, why the machine stopped: what init said, or the
// reason for a kernel panic. The result is one short line of printable text.
func LastWords(console []byte) (line string, ok bool) {
	at, mark, prefix := bytes.LastIndex(console, []byte(Farewell)), Farewell, ""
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
