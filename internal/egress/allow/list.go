// Package allow parses and compares the lists that say where a sandbox may connect.
//
// An entry is a host name, a wildcard (*.example.com, any depth, but not example.com), "*" for any
// public host, an IP address or a CIDR, with an optional :port. An IPv6 address or CIDR goes in
// brackets when it has a port. The package does no I/O and imports only the standard library.
package allow

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// MaxEntries bounds what Parse accepts.
const MaxEntries = 1024

// anyPort marks a rule of ParseHosts that names no port.
const anyPort = 0

var defaultPorts = []uint16{80, 443}

// List is an immutable set of destinations. The zero List allows nothing.
type List struct{ rules []rule }

type rule struct {
	target
	port uint16
}

func (r rule) covers(other rule) bool {
	return (r.port == anyPort || r.port == other.port) && r.target.covers(other.target)
}

// Parse reads a list in which an entry without a port means ports 80 and 443.
func Parse(entries []string) (List, error) {
	return parse(entries, defaultPorts)
}

// ParseHosts reads the hosts of a secret. An entry without a port means every port, and "*" and
// CIDRs are refused, since they would hand the secret to strangers.
func ParseHosts(entries []string) (List, error) {
	list, err := parse(entries, []uint16{anyPort})
	for _, r := range list.rules {
		if r.kind == everyone || r.kind == network && !r.prefix.IsSingleIP() {
			return List{}, fmt.Errorf("entry %q is too wide: name a host, a wildcard or one address", r.target)
		}
	}
	return list, err
}

func parse(entries []string, fallback []uint16) (List, error) {
	if len(entries) > MaxEntries {
		return List{}, fmt.Errorf("%d entries are more than the limit of %d", len(entries), MaxEntries)
	}
	var list List
	for _, entry := range entries {
		t, port, err := parseEntry(entry)
		if err != nil {
			return List{}, fmt.Errorf("entry %.300q: %w", entry, err)
		}
		ports := fallback
		if port != anyPort {
			ports = []uint16{port}
		}
		for _, port := range ports {
			list.rules = append(list.rules, rule{t, port})
		}
	}
	return list, nil
}

// Empty reports whether l allows nothing.
func (l List) Empty() bool { return len(l.rules) == 0 }

// Allows reports whether l lets a sandbox ask for port on host.
func (l List) Allows(host Host, port uint16) bool {
	return l.covers(rule{host.target, port})
}

// Names is like Allows, but does not count "*".
func (l List) Names(host Host, port uint16) bool {
	return slices.ContainsFunc(l.rules, func(r rule) bool {
		return r.kind != everyone && r.covers(rule{host.target, port})
	})
}

func (l List) covers(other rule) bool {
	return slices.ContainsFunc(l.rules, func(r rule) bool { return r.covers(other) })
}

// Ports returns, in order, the ports that a list from Parse allows on host.
func (l List) Ports(host Host) []uint16 {
	var ports []uint16
	for _, r := range l.rules {
		if r.target.covers(host.target) {
			ports = append(ports, r.port)
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

// Covers returns nil if every entry of other lies, on each of its ports, within an entry of l.
// Otherwise the error names the first that does not.
func (l List) Covers(other List) error {
	for _, r := range other.rules {
		if !l.covers(r) {
			return fmt.Errorf("%q on port %d is outside the pool's list", r.target, r.port)
		}
	}
	return nil
}

// Intersect returns the list that allows what both l and other allow. Both cover it.
func (l List) Intersect(other List) List {
	var both List
	seen := map[rule]bool{}
	for _, a := range l.rules {
		for _, b := range other.rules {
			// Two targets are nested or disjoint, so what they share is one of them.
			shared := rule{a.target, max(a.port, b.port)}
			if a.target.covers(b.target) {
				shared.target = b.target
			}
			if a.covers(shared) && b.covers(shared) && !seen[shared] {
				seen[shared] = true
				both.rules = append(both.rules, shared)
			}
		}
	}
	return both
}

// Private returns the first entry that names addresses that are not public, or "".
func (l List) Private() string {
	for _, r := range l.rules {
		if r.kind == network && private(r.prefix) {
			return r.String()
		}
	}
	return ""
}

// Strings returns l's entries in their canonical spelling. It never returns nil.
func (l List) Strings() []string {
	has := map[rule]bool{}
	for _, r := range l.rules {
		has[r] = true
	}
	entries := []string{}
	seen := map[string]bool{}
	for _, r := range l.rules {
		entry := r.String()
		paired := slices.Contains(defaultPorts, r.port) && has[rule{r.target, 80}] && has[rule{r.target, 443}]
		if !paired && r.port != anyPort {
			if strings.Contains(entry, ":") {
				entry = "[" + entry + "]"
			}
			entry += ":" + strconv.Itoa(int(r.port))
		}
		if !seen[entry] {
			seen[entry] = true
			entries = append(entries, entry)
		}
	}
	return entries
}

type kind uint8

const (
	exact kind = iota
	wildcard
	everyone
	network
)

// target is an entry without its port.
type target struct {
	kind   kind
	name   string // of a wildcard: the suffix, with its leading dot
	prefix netip.Prefix
}

func (t target) String() string {
	switch {
	case t.kind == exact:
		return t.name
	case t.kind != network:
		return "*" + t.name
	case t.prefix.IsSingleIP():
		return t.prefix.Addr().String()
	default:
		return t.prefix.String()
	}
}

func (t target) covers(other target) bool {
	switch t.kind {
	case everyone:
		return other.kind != network || !private(other.prefix)
	case wildcard:
		return strings.HasSuffix(other.name, t.name)
	case network:
		// 0.0.0.0/0 contains 10.0.0.1, but whoever wrote it did not name that network.
		return other.kind == network && within(other.prefix, t.prefix) && (private(t.prefix) || !private(other.prefix))
	default:
		return t == other
	}
}

// Host is one name or address in its canonical form. Hosts can be compared with ==.
type Host struct{ target }

// ParseHost reads a name, in any case and with or without its last dot, or an IP address.
func ParseHost(text string) (Host, error) {
	if addr, err := netip.ParseAddr(text); err == nil && addr.Zone() == "" {
		return HostOf(addr), nil
	}
	name, err := parseName(text)
	return Host{target{name: name}}, err
}

// HostOf returns the Host of addr. An IPv4-mapped address counts as the IPv4 address.
func HostOf(addr netip.Addr) Host {
	addr = addr.Unmap()
	return Host{target{kind: network, prefix: netip.PrefixFrom(addr, addr.BitLen())}}
}

// Addr returns h's address, which is not valid if h is a name.
func (h Host) Addr() netip.Addr { return h.prefix.Addr() }

func parseEntry(entry string) (target, uint16, error) {
	if strings.Contains(entry, "://") {
		return target{}, 0, errors.New("write a host or host:port, not a URL")
	}
	host, portText, hasPort := entry, "", false
	if rest, bracketed := strings.CutPrefix(entry, "["); bracketed {
		var closed bool
		host, rest, closed = strings.Cut(rest, "]")
		portText, hasPort = strings.CutPrefix(rest, ":")
		if !closed || !hasPort && rest != "" || !strings.Contains(host, ":") {
			return target{}, 0, errors.New("brackets are for IPv6, as in [2001:db8::1]:443")
		}
	} else if strings.Count(entry, ":") == 1 {
		host, portText, hasPort = strings.Cut(entry, ":")
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if hasPort && (err != nil || port == 0) {
		return target{}, 0, errors.New("the port must be a number from 1 to 65535")
	}
	t, err := parseTarget(host)
	return t, uint16(port), err
}

func parseTarget(text string) (target, error) {
	if text == "*" {
		return target{kind: everyone}, nil
	}
	if suffix, ok := strings.CutPrefix(text, "*."); ok {
		name, err := parseName(suffix)
		return target{kind: wildcard, name: "." + name}, err
	}
	if !strings.Contains(text, "/") {
		host, err := ParseHost(text)
		return host.target, err
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return target{}, errors.New("not a CIDR such as 192.0.2.0/24; a host takes no path")
	}
	if prefix != prefix.Masked() {
		return target{}, fmt.Errorf("the address has bits past the mask; the network is %s", prefix.Masked())
	}
	if prefix.Addr().Is4In6() {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	return target{kind: network, prefix: prefix}, nil
}

func parseName(text string) (string, error) {
	name := strings.TrimSuffix(text, ".")
	if name == "" || len(name) > 253 {
		return "", errors.New("a name has 1 to 253 characters")
	}
	var last string
	for last = range strings.SplitSeq(name, ".") {
		if last == "" || len(last) > 63 {
			return "", errors.New("each label of a name has 1 to 63 characters")
		}
		for _, c := range last {
			switch {
			case c == '*':
				return "", errors.New("* must be the whole first label, as in *.example.com")
			case c == '-', c == '_', '0' <= c && c <= '9', 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z':
			default:
				return "", fmt.Errorf("a name cannot hold %q; write international names in their xn-- form", c)
			}
		}
	}
	// Some resolvers read 127.1 and 0x7f000001 as addresses.
	last = strings.ToLower(last)
	if strings.Trim(last, "0123456789") == "" ||
		strings.HasPrefix(last, "0x") && strings.Trim(last[2:], "0123456789abcdef") == "" {
		return "", errors.New("neither a name nor a well-formed IP address")
	}
	return strings.ToLower(name), nil
}

// closed holds the ranges that lead to the node, its neighbours or its cloud's own services.
var closed = func() []netip.Prefix {
	var ranges []netip.Prefix
	for _, text := range []string{
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
		"192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3",
		"168.63.129.16/32",                               // Azure's host services
		"::/96",                                          // unspecified, loopback and IPv4-compatible
		"::ffff:0:0:0/96", "64:ff9b:1::/48", "2001::/32", // translators and Teredo
		"100::/64", "fc00::/7", "fe80::/9", "ff00::/8",
	} {
		prefix := netip.MustParsePrefix(text)
		ranges = append(ranges, prefix)
		if prefix.Addr().Is4() {
			ranges = append(ranges, embed(prefix, "64:ff9b::/96"), embed(prefix, "2002::/16"))
		}
	}
	return ranges
}()

// embed returns v4 as it is spelled under a NAT64 or 6to4 prefix.
func embed(v4 netip.Prefix, under string) netip.Prefix {
	base := netip.MustParsePrefix(under)
	bytes := base.Addr().As16()
	copy(bytes[base.Bits()/8:], v4.Addr().AsSlice())
	return netip.PrefixFrom(netip.AddrFrom16(bytes), base.Bits()+v4.Bits())
}

// Public reports whether addr may be reached without an entry that names its network.
func Public(addr netip.Addr) bool {
	return addr.IsValid() && !private(HostOf(addr).prefix)
}

// private reports whether all of prefix lies in one closed range.
func private(prefix netip.Prefix) bool {
	return slices.ContainsFunc(closed, func(outer netip.Prefix) bool { return within(prefix, outer) })
}

func within(inner, outer netip.Prefix) bool {
	return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
}
