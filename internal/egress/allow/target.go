package allow

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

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
