package allow_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress/allow"
)

// FuzzLists holds two lists of a user's, and a name of a guest's, to the rules of sets.
func FuzzLists(f *testing.F) {
	f.Add("*.example.com pypi.org:8080", "* A.Example.com.", "a.example.COM.", uint16(443))
	f.Add("0.0.0.0/0 10.0.0.0/7", "10.0.0.0/8:80 *", "::ffff:10.0.0.1", uint16(80))
	f.Add("[2001:db8::/32]:22 ::ffff:192.0.2.0/120", "[::/0]:22 64:ff9b::/96", "2001:db8::1", uint16(22))
	f.Add("*", "*:1", "0x7f.1", uint16(1))
	f.Fuzz(func(t *testing.T, first, second, name string, port uint16) {
		a, _ := allow.Parse(strings.Fields(first)) // what is refused is the empty list
		b, _ := allow.Parse(strings.Fields(second))
		again, err := allow.Parse(a.Strings())
		require.NoError(t, err)
		require.NoError(t, a.Covers(again))
		require.NoError(t, again.Covers(a))
		both := a.Intersect(b)
		require.NoError(t, a.Covers(both))
		require.NoError(t, b.Covers(both))

		h, err := allow.ParseHost(name)
		if err != nil {
			return
		}
		require.Regexp(t, `^[a-z0-9_.:-]{1,253}$`, h.String())
		require.Equal(t, h, host(t, h.String()))
		require.Equal(t, a.Allows(h, port) && b.Allows(h, port), both.Allows(h, port))
		if h.Addr().IsValid() && !allow.Public(h.Addr()) && a.Allows(h, port) {
			require.NotEmpty(t, a.Private(), "a list that reaches a private address says so")
		}
	})
}
