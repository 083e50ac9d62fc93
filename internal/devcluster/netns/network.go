// Package netns joins network namespaces to each other and to the host, so that one machine can be
// several, and one of them can be cut off. It needs root, and the programs ip and nsenter.
//
// The bridge lies in a namespace of its own, out of reach of the host's firewall, and the host gets
// only one link with one address. No namespace is mounted anywhere: this process holds them open, so
// the kernel removes the bridge and the host's link however the process ends.
package netns

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
)

const (
	// subnets is how many networks of 24 bits there are in 198.18.0.0/15, which RFC 2544 sets aside for tests.
	subnets = 512
	bridge  = "br0"

	// Interface is the name of the link in each namespace.
	Interface = "eth0"
	// MaxNamespaces is how many a Network has addresses for.
	MaxNamespaces = 253
)

// Network is a bridge with the host and some namespaces on it. They have no route to anything else.
type Network struct {
	// HostAddr is the host's address on the network.
	HostAddr netip.Addr
	Prefix   netip.Prefix

	// name is that of the host's link, and of the reservation that keeps other Networks off Prefix.
	name        string
	reservation io.Closer
	hub         *Namespace

	mu      sync.Mutex
	members []*Namespace
	closed  bool
}

// New makes a network on addresses that the host has no route to and no other Network uses.
// It first kills what still runs in the networks of processes that died.
func New() (*Network, error) {
	if err := killOrphans(); err != nil {
		return nil, err
	}
	n, err := reserveSubnet()
	if err != nil {
		return nil, err
	}
	if n.hub, err = newNamespace(n, "hub"); err != nil {
		return nil, errors.Join(err, n.reservation.Close())
	}
	err = n.hub.ip("link add " + bridge + " up type bridge")
	if err == nil {
		err = ip(exec.Command("ip"),
			fmt.Sprintf("link add %s type veth peer name host netns %s", n.name, n.hub.Path()),
			fmt.Sprintf("address add %s/%d dev %s", n.HostAddr, n.Prefix.Bits(), n.name),
			"link set "+n.name+" up")
	}
	if err == nil {
		err = n.hub.ip("link set host master " + bridge + " up")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make the network %s: %w", n.Prefix, err), n.Close())
	}
	return n, nil
}

func reserveSubnet() (*Network, error) {
	routes, err := hostRoutes()
	if err != nil {
		return nil, err
	}
	for _, i := range rand.Perm(subnets) {
		prefix := netip.PrefixFrom(netip.AddrFrom4([4]byte{198, byte(18 + i/256), byte(i), 0}), 24)
		if slices.ContainsFunc(routes, prefix.Overlaps) {
			continue
		}
		name := fmt.Sprintf("paddock%d", i)
		if reservation, err := reserve(name); err == nil {
			return &Network{HostAddr: prefix.Addr().Next(), Prefix: prefix, name: name, reservation: reservation}, nil
		}
	}
	return nil, errors.New("all of 198.18.0.0/15 is in use on this host")
}

// reserve holds a name with an abstract Unix socket, which goes away with this process.
func reserve(name string) (io.Closer, error) {
	return net.Listen("unix", "@paddock-netns-"+name)
}

// hostRoutes leaves out default routes, and the halves of one that a VPN installs.
func hostRoutes() ([]netip.Prefix, error) {
	out, err := exec.Command("ip", "-4", "-json", "route", "show", "table", "all").Output()
	if err != nil {
		return nil, fmt.Errorf("list the host's routes with ip, of the package iproute2: %w", err)
	}
	var routes []struct{ Dst string }
	if err := json.Unmarshal(out, &routes); err != nil {
		return nil, fmt.Errorf("read the host's routes: %w", err)
	}
	var prefixes []netip.Prefix
	for _, route := range routes {
		if !strings.Contains(route.Dst, "/") {
			route.Dst += "/32"
		}
		if prefix, err := netip.ParsePrefix(route.Dst); err == nil && prefix.Bits() > 1 {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes, nil
}

// Add makes a namespace with loopback and the network's next address. The name is for messages.
func (n *Network) Add(name string) (*Namespace, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.closed:
		return nil, errors.New("the network is closed")
	case len(n.members) == MaxNamespaces:
		return nil, fmt.Errorf("a network holds at most %d namespaces", MaxNamespaces)
	}
	ns, err := newNamespace(n, name)
	if err != nil {
		return nil, err
	}
	addr := n.HostAddr.As4()
	addr[3] += byte(1 + len(n.members))
	ns.Addr, ns.port = netip.AddrFrom4(addr), fmt.Sprintf("port%d", addr[3])
	n.members = append(n.members, ns)

	err = n.hub.ip(
		fmt.Sprintf("link add %s type veth peer name %s netns %s", ns.port, Interface, ns.Path()),
		"link set "+ns.port+" master "+bridge+" up")
	if err == nil {
		err = ns.ip(
			"link set lo up",
			fmt.Sprintf("address add %s/%d dev %s", ns.Addr, n.Prefix.Bits(), Interface),
			"link set "+Interface+" up")
	}
	if err != nil {
		return nil, fmt.Errorf("connect %s: %w", name, err)
	}
	return ns, nil
}

// Close kills every process in the namespaces, and removes them and the host's link. It is safe to repeat.
func (n *Network) Close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil
	}
	n.closed = true
	var errs []error
	for _, ns := range n.members {
		errs = append(errs, ns.Kill(), ns.file.Close())
	}
	// The kernel would remove the link with the hub, but some time after.
	if _, err := net.InterfaceByName(n.name); err == nil {
		errs = append(errs, ip(exec.Command("ip"), "link delete "+n.name))
	}
	return errors.Join(append(errs, n.hub.file.Close(), n.reservation.Close())...)
}

// ip gives commands to the program that cmd runs.
func ip(cmd *exec.Cmd, commands ...string) error {
	cmd.Args = append(cmd.Args, "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("ip %q: %w: %s", commands, err, strings.TrimSpace(string(out)))
	}
	return nil
}
