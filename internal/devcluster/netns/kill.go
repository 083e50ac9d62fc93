package netns

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

const (
	// marker is set to the network's name for each command, whose descendants inherit it.
	marker      = "PADDOCK_NETNS"
	killTimeout = time.Minute
)

// Kill ends every process in the namespace, as a power cut would.
func (ns *Namespace) Kill() error {
	own, err := ns.file.Stat()
	if err != nil {
		return err
	}
	return killAll(func(proc string) bool {
		theirs, err := os.Stat(proc + "/ns/net")
		return err == nil && os.SameFile(own, theirs)
	})
}

// killOrphans kills the processes of each network that has lost its reservation, and so its owner.
func killOrphans() error {
	seen := map[string]bool{"": true}
	for _, pid := range otherProcesses() {
		name := networkOf(procDir(pid))
		if seen[name] {
			continue
		}
		seen[name] = true
		reservation, err := reserve(name)
		if err != nil {
			continue
		}
		err = killAll(func(proc string) bool { return networkOf(proc) == name })
		_ = reservation.Close()
		if err != nil {
			return fmt.Errorf("clean up after the network %s: %w", name, err)
		}
	}
	return nil
}

func networkOf(proc string) string {
	env, _ := os.ReadFile(proc + "/environ")
	for entry := range strings.SplitSeq(string(env), "\x00") {
		if name, ok := strings.CutPrefix(entry, marker+"="); ok {
			return name
		}
	}
	return ""
}

// killAll kills the processes whose directory in /proc matches, until none is left to start another.
func killAll(matches func(proc string) bool) error {
	for deadline := time.Now().Add(killTimeout); ; time.Sleep(20 * time.Millisecond) {
		var found []int
		for _, pid := range otherProcesses() {
			if !matches(procDir(pid)) {
				continue
			}
			found = append(found, pid)
			// A handle taken before the second look cannot lead to another process with the same pid.
			if p, err := os.FindProcess(pid); err == nil {
				if matches(procDir(pid)) {
					_ = p.Kill()
				}
				_ = p.Release()
			}
		}
		if len(found) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the processes %v do not end", found)
		}
	}
}

func otherProcesses() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != os.Getpid() {
			pids = append(pids, pid)
		}
	}
	return pids
}

func procDir(pid int) string {
	return "/proc/" + strconv.Itoa(pid)
}
