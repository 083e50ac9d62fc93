// Package allow parses and compares the lists that say where a sandbox may connect.
//
// An entry is a host name, a wildcard (*.example.com, any depth, but not example.com), "*" for any
// public host, an IP address or a CIDR, with an optional :port. An IPv6 address or CIDR goes in
// brackets when it has a port. The package does no I/O and imports only the standard library.
package allow

import (
	"fmt"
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
