package agent

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"os/signal"
	"reflect"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// takeStdio moves the channel off descriptors 0 and 1, since programs made for containers write
// their logs to /proc/1/fd/1.
func takeStdio(null int) (io.ReadWriter, error) {
	var ends [2]*os.File
	for fd := range ends {
		moved, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 3)
		if err != nil {
			return nil, err
		}
		if err := unix.Dup3(null, fd, 0); err != nil {
			return nil, err
		}
		if err := unix.SetNonblock(moved, true); err != nil {
			return nil, err
		}
		ends[fd] = os.NewFile(uintptr(moved), "channel")
	}
	return struct {
		io.Reader
		io.Writer
	}{ends[0], ends[1]}, nil
}

// becomeInit sets up what the agent needs to survive, and what every command inherits from it.
func becomeInit(processes int) error {
	// Each further thread makes hand-overs between goroutines cost system calls, and counts
	// against root's processes.
	runtime.GOMAXPROCS(1)
	if err := dropSignals(); err != nil {
		return fmt.Errorf("catching signals: %w", err)
	}
	// A runtime may have leaked descriptors. A kernel too old for this call just passes them on.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	syscall.Umask(0o022)
	if err := os.Chdir("/"); err != nil {
		return err
	}
	if processes > 0 {
		limit := unix.Rlimit{Cur: uint64(processes), Max: uint64(processes)}
		if err := unix.Setrlimit(unix.RLIMIT_NPROC, &limit); err != nil {
			return fmt.Errorf("limiting processes to %d: %w", processes, err)
		}
	}
	if err := withholdCapabilities(unix.CAP_SYS_RESOURCE, unix.CAP_NET_ADMIN); err != nil {
		return fmt.Errorf("keeping capabilities from commands (the agent must be built without cgo): %w", err)
	}
	// This hides the channel's descriptors in /proc/1.
	return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

// dropSignals catches every signal that can be caught, since gVisor does not shield PID 1 as Linux
// does. Ignoring them instead would be inherited by commands.
//
// Go keeps only the signals that it needs, since it spends a system call on each of those at every fork.
// The others get a copy of its settings, with a handler that is a bare return instruction.
func dropSignals() error {
	const maskSize, lastSignal, allThreads = 8, 64, syscall.Signal(33)
	kept := []os.Signal{unix.SIGCHLD, unix.SIGURG, unix.SIGSEGV, unix.SIGBUS, unix.SIGFPE, unix.SIGILL, unix.SIGTRAP, allThreads, unix.SIGKILL, unix.SIGSTOP}
	signal.Notify(make(chan os.Signal, 1), kept...)
	var action [4]uint64
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGUSR1), 0, uintptr(unsafe.Pointer(&action)), maskSize, 0, 0)
	action[0] = uint64(reflect.ValueOf(doNothing).Pointer())
	for sig := syscall.Signal(1); sig <= lastSignal && errno == 0; sig++ {
		if !slices.Contains(kept, os.Signal(sig)) {
			signal.Ignore(sig)
			_, _, errno = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&action)), 0, maskSize, 0, 0)
		}
	}
	if errno != 0 {
		return errno
	}
	return nil
}

//go:nosplit
func doNothing() {}

// withholdCapabilities makes sure that no program that the agent starts gets the given ones, while
// the agent keeps them. Capabilities belong to threads, and any thread may fork.
func withholdCapabilities(capabilities ...uintptr) error {
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	sets := new([2]unix.CapUserData)
	if err := unix.Capget(header, &sets[0]); err != nil {
		return err
	}
	if sets[0].Inheritable|sets[1].Inheritable != 0 {
		sets[0].Inheritable, sets[1].Inheritable = 0, 0
		_, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(sets)), 0)
		if errno != 0 {
			return errno
		}
	}
	for _, capability := range capabilities {
		if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability, 0); errno != 0 {
			return errno
		}
	}
	return nil
}

// addLoopbackAddress gives lo the address 127.0.0.2, which a restore loses. With 127.0.0.1 alone,
// getaddrinfo with AI_ADDRCONFIG concludes that there is no IPv4.
func addLoopbackAddress() error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	const loopbackIndex = 1
	request := struct {
		Header  unix.NlMsghdr
		Message unix.IfAddrmsg
		Local   unix.RtAttr
		Address [4]byte
	}{
		Header:  unix.NlMsghdr{Type: unix.RTM_NEWADDR, Flags: unix.NLM_F_REQUEST | unix.NLM_F_ACK | unix.NLM_F_CREATE | unix.NLM_F_EXCL},
		Message: unix.IfAddrmsg{Family: unix.AF_INET, Prefixlen: 8, Scope: unix.RT_SCOPE_HOST, Index: loopbackIndex},
		Local:   unix.RtAttr{Len: unix.SizeofRtAttr + 4, Type: unix.IFA_LOCAL},
		Address: [4]byte{127, 0, 0, 2},
	}
	request.Header.Len = uint32(binary.Size(request))
	message, err := binary.Append(nil, binary.NativeEndian, request)
	if err != nil {
		return err
	}
	if err := unix.Sendto(fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	var ack [256]byte
	if _, err := unix.Read(fd, ack[:]); err != nil {
		return err
	}
	errno := syscall.Errno(-int32(binary.NativeEndian.Uint32(ack[unix.SizeofNlMsghdr:])))
	if errno != 0 && errno != unix.EEXIST {
		return errno
	}
	return nil
}
