// Package bpf loads the two small programs that a microVM gives its kernel.
package bpf

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Instruction is a struct bpf_insn.
type Instruction struct {
	op byte
	// registers has the destination in its low half, and the source in its high half.
	registers byte
	offset    int16
	value     int32
}

// Op makes an instruction. One that has no source register takes 0.
func Op(op, destination, source byte, offset int16, value int32) Instruction {
	return Instruction{op: op, registers: destination | source<<4, offset: offset, value: value}
}

// Attach loads a program of a kind, and attaches it to a namespace or a cgroup until the caller exits.
func Attach(kind, attachType uint32, code []Instruction, path string) error {
	loaded, err := Call(unix.BPF_PROG_LOAD, &struct {
		kind, count   uint32
		code, license unsafe.Pointer
		_             [44]byte
		attachType    uint32
	}{
		kind: kind, count: uint32(len(code)), attachType: attachType,
		code: unsafe.Pointer(&code[0]), license: unsafe.Pointer(new(byte)),
	})
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(loaded) }()
	target, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(target) }()
	// The program stays attached for as long as the descriptor that this returns is open.
	_, err = Call(unix.BPF_LINK_CREATE, &struct{ program, target, attachType uint32 }{uint32(loaded), uint32(target), attachType})
	return err
}

// Call takes the start of a union bpf_attr. The kernel reads the rest as zeros.
func Call[Attributes any](command uintptr, attributes *Attributes) (int, error) {
	for {
		fd, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attributes)), unsafe.Sizeof(*attributes))
		switch errno {
		case 0:
			return int(fd), nil
		case unix.EAGAIN, unix.EINTR: // The verifier gives up when a signal comes, and Go sends them.
		default:
			return 0, errno
		}
	}
}
