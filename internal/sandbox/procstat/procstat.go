// Package procstat reads the file stat that /proc has for each process and thread.
package procstat

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Stat is part of what the file says.
type Stat struct {
	PID, Parent, Threads int
	Program              string
	// State is the letter that ps shows.
	State byte
	// ChildFaults counts the minor page faults of the children that the process has reaped.
	ChildFaults uint64
	// UserTicks is the CPU time in user mode, and Started counts from the machine's boot. Both are in clock ticks.
	UserTicks, Started uint64
	// Exit is how a zombie ended.
	Exit unix.WaitStatus
}

// Read takes the directory of a process or a thread. For one that has gone, the error is ENOENT or ESRCH.
// It makes half the system calls of os.ReadFile, since some callers read thousands of these files a second.
func Read(dir string) (Stat, error) {
	path := dir + "/stat"
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return Stat{}, &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	var buf [2048]byte // more than 52 numbers and a name can take
	n, err := unix.Read(fd, buf[:])
	if err != nil {
		return Stat{}, &os.PathError{Op: "read", Path: path, Err: err}
	}
	// The name is in brackets, and may itself hold spaces and brackets.
	pid, rest, _ := strings.Cut(string(buf[:n]), " (")
	program, rest, _ := strings.CutLast(rest, ") ")
	fields := append([]string{"", pid, program}, strings.Fields(rest)...) // numbered as in proc_pid_stat(5)
	if len(fields) <= 52 {
		return Stat{}, fmt.Errorf("%s has too few fields", path)
	}
	number := func(field int) uint64 {
		value, _ := strconv.ParseUint(fields[field], 10, 64) // the kernel writes these as unsigned numbers
		return value
	}
	return Stat{
		PID: int(number(1)), Program: program, State: fields[3][0], Parent: int(number(4)), ChildFaults: number(11),
		UserTicks: number(14), Threads: int(number(20)), Started: number(22), Exit: unix.WaitStatus(number(52)),
	}, nil
}
