package allow

import (
	"net/netip"
	"slices"
)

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
