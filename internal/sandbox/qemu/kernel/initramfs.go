package kernel

import (
	"bufio"
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
)

// WriteInitramfs writes an uncompressed initramfs with paddock-init, paddock-guest and the modules.
// The same inputs give the same bytes.
func (k *Kernel) WriteInitramfs(w io.Writer, initPath, agentPath string) error {
	archive := &cpio{out: bufio.NewWriter(w)}
	for _, program := range [][2]string{{control.InitPath, initPath}, {control.AgentPath, agentPath}} {
		data, err := readProgram(program[1])
		if err != nil {
			return fmt.Errorf("put %q in an initramfs: %w", program[1], err)
		}
		archive.add(program[0], unix.S_IFREG|0o755, 0, data)
	}
	archive.add("/dev", unix.S_IFDIR|0o755, 0, nil)
	archive.add("/dev/console", unix.S_IFCHR|0o600, unix.Mkdev(5, 1), nil)
	archive.add(control.ModulesDir, unix.S_IFDIR|0o755, 0, nil)
	for i, m := range k.modules {
		archive.add(fmt.Sprintf("%s/%03d-%s", control.ModulesDir, i, m.name), unix.S_IFREG|0o644, 0, m.data)
	}
	archive.add("TRAILER!!!", 0, 0, nil)
	return archive.out.Flush()
}

// readProgram returns as much of a static program as the kernel loads. The rest, symbols and debugging
// information, would be a third of it, and take that room in every guest's memory.
func readProgram(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	file, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	if file.Class != elf.ELFCLASS64 || file.Machine != elf.EM_X86_64 {
		return nil, fmt.Errorf("it is for %v, and a microVM is x86-64", file.Machine)
	}
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, errors.New("it is not static: build it with CGO_ENABLED=0")
	}
	var end uint64
	for _, p := range file.Progs {
		end = max(end, p.Off+p.Filesz)
	}
	if end == 0 || end > uint64(len(data)) {
		return nil, errors.New("it is not a whole program")
	}
	return data[:end], nil
}

// cpio writes the "newc" format. Its writer keeps the first error for Flush.
type cpio struct {
	out     *bufio.Writer
	entries int
	offset  int
}

// add makes a file of root's, dated 1970.
func (c *cpio) add(name string, mode uint32, device uint64, data []byte) {
	name = strings.TrimPrefix(name, "/") + "\x00"
	c.entries++
	header := []byte("070701")
	const uid, gid, links, mtime, major, minor, check = 0, 0, 1, 0, 0, 0, 0
	for _, field := range []any{
		c.entries, mode, uid, gid, links, mtime, len(data), major, minor, unix.Major(device), unix.Minor(device), len(name), check,
	} {
		header = fmt.Appendf(header, "%08x", field)
	}
	c.padded(append(header, name...))
	c.padded(data)
}

func (c *cpio) padded(data []byte) {
	padding := -(c.offset + len(data)) & 3
	_, _ = c.out.Write(data)
	_, _ = c.out.Write(make([]byte, padding))
	c.offset += len(data) + padding
}
