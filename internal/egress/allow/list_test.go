package allow_test

import (
	"math/rand/v2"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress/allow"
)

func parse(t *testing.T, entries ...string) allow.List {
	t.Helper()
	list, err := allow.Parse(entries)
	require.NoError(t, err)
	return list
}

func host(t *testing.T, text string) allow.Host {
	t.Helper()
	h, err := allow.ParseHost(text)
	require.NoError(t, err)
	return h
}

func TestAllows(t *testing.T) {
	for _, c := range []struct {
		entry, host string
		port        uint16
		want        bool
	}{
		{"Example.COM.", "example.com", 443, true},
		{"example.com", "EXAMPLE.com.", 80, true},
		{"example.com", "example.com", 22, false},
		{"example.com", "example.com", 0, false},
		{"example.com", "www.example.com", 443, false},
		{"example.com:22", "example.com", 443, false},
		{"*.example.com", "a.b.example.com", 443, true},
		{"*.example.com", "example.com", 443, false},
		{"*.example.com", "badexample.com", 443, false},
		{"*", "192.0.2.1", 443, true},
		{"*", "10.0.0.1", 443, false},
		{"*:22", "example.com", 22, true},
		{"10.0.0.0/8:5432", "::ffff:10.1.2.3", 5432, true},
		{"::ffff:10.0.0.0/104", "10.1.2.3", 443, true},
		{"0.0.0.0/0", "192.0.2.1", 443, true},
		{"0.0.0.0/0", "127.0.0.1", 443, false},
		{"::/0", "fd00::1", 443, false},
		{"[2001:db8::/32]:22", "2001:db8::1", 22, true},
		{"2001:db8::1", "2001:DB8:0::1", 443, true},
	} {
		require.Equal(t, c.want, parse(t, c.entry).Allows(host(t, c.host), c.port), "%+v", c)
	}
}

func TestErrorsNameTheEntry(t *testing.T) {
	for _, entry := range []string{
		"", ".", " a.com", "a..com", "https://a.com", "a.com/path", "a.com:", "a.com:0", "a.com:65536", "a.com:+1", "a.com:http",
		"a.*.com", "*a.com", "*.", "**", "bücher.de", "\u212aa.com", "127.1", "0x7f000001", "010.0.0.1", "10.0.0.1/8", "10.0.0.0/33",
		"[::1", "[::1]x", "[a.com]:80", "fe80::1%eth0", "a.com\n", "user@a.com", strings.Repeat("a", 64) + ".com",
	} {
		_, err := allow.Parse([]string{"fine.com", entry})
		require.ErrorContains(t, err, strconv.Quote(entry))
	}
	_, err := allow.Parse(make([]string, allow.MaxEntries+1))
	require.ErrorContains(t, err, "limit")
	for _, entry := range []string{"*", "192.0.2.0/24"} {
		_, err := allow.ParseHosts([]string{entry})
		require.ErrorContains(t, err, "too wide")
	}
}

func TestCovers(t *testing.T) {
	ceiling := parse(t, "*.example.com", "a.org:80", "a.org:443", "10.0.0.0/8")
	require.NoError(t, ceiling.Covers(parse(t, "*.x.example.com:80", "a.org", "10.1.0.0/16")))
	require.NoError(t, allow.List{}.Covers(parse(t)))
	require.ErrorContains(t, ceiling.Covers(parse(t, "a.org", "x.example.com:22")), `"x.example.com" on port 22`)
	require.Error(t, parse(t, "*").Covers(parse(t, "10.0.0.0/8")))
	require.Equal(t, "10.0.0.0/8", ceiling.Private())
}

func TestPublic(t *testing.T) {
	for text, want := range map[string]bool{
		"0.0.0.0": false, "127.9.9.9": false, "10.0.0.1": false, "172.31.0.1": false, "192.168.0.1": false,
		"169.254.1.1": false, "100.64.0.1": false, "224.0.0.1": false, "255.255.255.255": false,
		"172.32.0.1": true, "100.128.0.1": true, "192.0.2.1": true,
	} {
		b := netip.MustParseAddr(text).As4()
		for _, addr := range []netip.Addr{
			netip.AddrFrom4(b), netip.MustParseAddr("::ffff:" + text), netip.MustParseAddr("64:ff9b::" + text),
			netip.AddrFrom16([16]byte{0x20, 0x02, b[0], b[1], b[2], b[3], 15: 1}),
		} {
			require.Equal(t, want, allow.Public(addr), addr)
		}
	}
	for _, text := range []string{"::", "::1", "::10.0.0.1", "fe80::1", "fe80::1%lo", "fec0::1", "fd00::1", "ff02::1", "2001::1", "64:ff9b:1::1"} {
		require.False(t, allow.Public(netip.MustParseAddr(text)), text)
	}
	require.False(t, allow.Public(netip.Addr{}))
}

func TestListsBehaveAsSets(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	targets := strings.Fields("* *.com *.a.com a.com b.a.com c.org 0.0.0.0/0 8.0.0.0/6 10.0.0.0/8 10.1.0.0/16 10.1.0.1 8.8.8.8 " +
		"[::/0] [fd00::/8] [fd00::1] [64:ff9b::/96] [64:ff9b::a00:0/104] [2001:db8::1]")
	hosts := strings.Fields("com a.com b.a.com c.b.a.com c.org d.net 8.8.8.8 9.0.0.1 10.1.0.1 10.2.0.1 127.0.0.1 192.0.2.1 " +
		"fd00::1 fd00::2 64:ff9b::a00:1 64:ff9b::808:808 2001:db8::1")
	draw := func() allow.List {
		entries := make([]string, random.IntN(5))
		for i := range entries {
			entries[i] = targets[random.IntN(len(targets))] + []string{"", ":22", ":443"}[random.IntN(3)]
		}
		return parse(t, entries...)
	}
	for range 1000 {
		a, b := draw(), draw()
		both, again, covers := a.Intersect(b), parse(t, a.Strings()...), a.Covers(b) == nil
		require.NoError(t, a.Covers(both))
		require.NoError(t, b.Covers(both))
		for _, text := range hosts {
			for _, port := range []uint16{22, 80, 443} {
				h := host(t, text)
				inA, inB := a.Allows(h, port), b.Allows(h, port)
				if both.Allows(h, port) != (inA && inB) || again.Allows(h, port) != inA || covers && inB && !inA {
					t.Fatalf("%v and %v at %s, port %d", a.Strings(), b.Strings(), h, port)
				}
			}
		}
	}
}

func TestWhatParsesReadsBackTheSame(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pieces := strings.Fields("* . : :: [ ] / a B 0 1 80 443 10.0.0.0 ffff % - é")
	for range 50000 {
		var entry strings.Builder
		for range random.IntN(7) {
			entry.WriteString(pieces[random.IntN(len(pieces))])
		}
		if list, err := allow.Parse([]string{entry.String()}); err == nil {
			require.Equal(t, list, parse(t, list.Strings()...), entry.String())
		}
	}
}
