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
