package state

import (
	"bytes"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Stat is part of what /proc says of a process or a thread.
type Stat struct {
	// State is the letter that ps shows.
	State  byte
	Parent int
	// ChildFaults counts the minor page faults of the children that the process has reaped.
	ChildFaults string
	// Exit is how a zombie ended.
	Exit unix.WaitStatus
}

// ReadStat reads the file stat in a directory of /proc. It reports false for a process that has gone.
func ReadStat(dir string) (Stat, bool) {
	// The fields are counted from the end of the name, which may hold any character.
	const state, parent, childFaults, exit = 0, 1, 8, 49
	data, _ := os.ReadFile(dir + "/stat")
	fields := strings.Fields(string(data[bytes.LastIndexByte(data, ')')+1:]))
	if len(fields) <= exit {
		return Stat{}, false
	}
	pid, _ := strconv.Atoi(fields[parent])
	status, _ := strconv.ParseUint(fields[exit], 10, 32)
	return Stat{State: fields[state][0], Parent: pid, ChildFaults: fields[childFaults], Exit: unix.WaitStatus(status)}, true
}
