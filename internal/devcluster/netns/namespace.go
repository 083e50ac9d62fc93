package netns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// Namespace is one machine of a Network. Only its network is its own: it has the host's files and cgroups.
type Namespace struct {
	Name string
	Addr netip.Addr

	network *Network
	file    *os.File
	// port is the bridge's end of its link.
	port string
}

func newNamespace(network *Network, name string) (*Namespace, error) {
	ns := &Namespace{Name: name, network: network}
	err := visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		ns.file, err = os.Open(threadNamespace)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("make the network namespace %s, which needs root: %w", name, err)
	}
	return ns, nil
}

// visit runs f on a thread that enter has moved to another namespace.
func visit(enter, f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open(threadNamespace)
		if err == nil {
			defer home.Close()
			err = enter()
		}
		if err == nil {
			err = f()
			if stuck := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); stuck != nil {
				done <- errors.Join(err, stuck)
				return // still locked, so the thread ends
			}
		}
		runtime.UnlockOSThread()
		done <- err
	}()
	return <-done
}

// Path is a file that other processes can enter the namespace by, as with `nsenter --net=PATH`.
func (ns *Namespace) Path() string {
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.file.Fd())
}

// Argv returns a command line that runs argv in the namespace, as the same process.
func (ns *Namespace) Argv(argv ...string) []string {
	// `ip netns exec` would mount a new /sys, without the cgroups.
	return append([]string{"nsenter", "--net=" + ns.Path(), "--", "env", marker + "=" + ns.network.name}, argv...)
}

// Command is exec.CommandContext in the namespace. The program is looked for on the command's own PATH.
func (ns *Namespace) Command(ctx context.Context, name string, args ...string) *exec.Cmd {
	argv := ns.Argv(append([]string{name}, args...)...)
	return exec.CommandContext(ctx, argv[0], argv[1:]...)
}

// Do runs f in the namespace, where the sockets that it opens stay. Goroutines that it starts are outside.
func (ns *Namespace) Do(f func() error) error {
	return visit(func() error { return unix.Setns(int(ns.file.Fd()), unix.CLONE_NEWNET) }, f)
}

// DialContext connects from within the namespace, so it reaches that loopback too. The host must be an IP address.
func (ns *Namespace) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = ns.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Cut drops all that the namespace sends and is sent. Its link stays up, and no connection is reset.
func (ns *Namespace) Cut() error {
	return ns.network.hub.ip("link set " + ns.port + " nomaster")
}

// Heal undoes Cut.
func (ns *Namespace) Heal() error {
	return ns.network.hub.ip("link set " + ns.port + " master " + bridge)
}

func (ns *Namespace) ip(commands ...string) error {
	return ip(ns.Command(context.Background(), "ip"), commands...)
}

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
