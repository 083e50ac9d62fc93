package harbor

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress/allow"
)

// Resources is what a task asks for. Zero is no demand.
type Resources struct{ CPUs, MemoryMB, DiskMB int }

func (r Resources) String() string {
	var parts []string
	for i, n := range []int{r.CPUs, r.MemoryMB, r.DiskMB} {
		if n > 0 {
			parts = append(parts, fmt.Sprintf([]string{"%d CPUs", "%d MB of memory", "%d MB of disk"}[i], n))
		}
	}
	return strings.Join(parts, ", ")
}

func (r Resources) atLeast(other Resources) Resources {
	return Resources{CPUs: max(r.CPUs, other.CPUs), MemoryMB: max(r.MemoryMB, other.MemoryMB), DiskMB: max(r.DiskMB, other.DiskMB)}
}

// Fit returns the smallest of pools whose sandboxes have r: by memory, then CPUs, then disk, then their
// order. If none has, it returns the largest, and an error that says so. pools must not be empty.
func (r Resources) Fit(pools []api.Pool) (string, error) {
	pools = slices.Clone(pools)
	slices.SortStableFunc(pools, func(a, b api.Pool) int {
		return cmp.Or(a.Shape.MemoryMB-b.Shape.MemoryMB, a.Shape.VCPUs-b.Shape.VCPUs, a.Shape.DiskMB-b.Shape.DiskMB)
	})
	var offers []string
	for _, pool := range pools {
		if pool.Shape == (api.Shape{}) && len(pools) > 1 {
			offers = append(offers, fmt.Sprintf("pool %q has no slots", pool.Name))
			continue
		}
		has := Resources{CPUs: pool.Shape.VCPUs, MemoryMB: pool.Shape.MemoryMB, DiskMB: pool.Shape.DiskMB}
		if has.CPUs >= r.CPUs && has.MemoryMB >= r.MemoryMB && has.DiskMB >= r.DiskMB {
			return pool.Name, nil
		}
		offers = append(offers, fmt.Sprintf("pool %q has %s", pool.Name, cmp.Or(has.String(), "no slots")))
	}
	return pools[len(pools)-1].Name, fmt.Errorf("the task needs %s, and %s", r, strings.Join(offers, "; "))
}

// Network is what a phase of a task may reach. The zero Network is nothing.
type Network struct {
	Public bool
	// Hosts are names and wildcards, each on every port.
	Hosts []string
}

func baselineNetwork(environment table) Network {
	// allow_internet is the older spelling, and gives way to the newer.
	return phaseNetwork(environment, Network{Public: environment.flag("allow_internet", true)})
}

func phaseNetwork(t table, fallback Network) Network {
	mode, hosts := t.text("network_mode"), t.texts("allowed_hosts")
	if mode != "allowlist" && len(hosts) > 0 {
		t.fail("allowed_hosts", `needs network_mode = "allowlist"`)
	}
	switch {
	case !t.has("network_mode"):
		return fallback
	case mode == "public" || mode == "no-network":
		return Network{Public: mode == "public"}
	case mode != "allowlist":
		t.mistype("network_mode", `"public", "no-network" or "allowlist"`)
	}
	for i, host := range hosts {
		hosts[i] = strings.TrimSpace(host)
		_, notAddress := netip.ParseAddr(strings.Split(hosts[i], "/")[0])
		if notAddress == nil {
			t.fail("allowed_hosts", "has the address %.60q, and a sandbox connects only to names unless it uses a proxy", host)
		} else if _, err := allow.ParseHosts(hosts[i : i+1]); err != nil || strings.Contains(host, ":") {
			t.fail("allowed_hosts", "has %.300q, which is not a name such as pypi.org or *.debian.org", host)
		}
	}
	return Network{Hosts: hosts}
}

// Within returns the part of a pool's list that n allows. If the pool falls short of n, the error
// says how, and the list is still the most that the task can be given.
func (n Network) Within(pool api.Egress) (api.Egress, error) {
	ceiling, err := allow.Parse(pool.Allow)
	if err != nil {
		return api.Egress{Allow: []string{}}, fmt.Errorf("the pool's list: %w", err)
	}
	if n.Public {
		all := api.Egress{Allow: ceiling.Strings()}
		if !slices.ContainsFunc(all.Allow, func(entry string) bool { return entry == "*" || entry == "*:443" }) {
			err = errors.New(`the task has the public network, which is Harbor's default, and the pool's list lacks "*"`)
		}
		return all, err
	}
	granted := api.Egress{Allow: []string{}}
	for _, host := range n.Hosts {
		wanted, _ := allow.ParseHosts([]string{host}) // checked when it was read
		shared := ceiling.Intersect(wanted).Strings()
		granted.Allow = append(granted.Allow, shared...)
		// The pool need not allow every port, but it must allow every name that a wildcard covers.
		whole := slices.ContainsFunc(shared, func(entry string) bool {
			if name, _, err := net.SplitHostPort(entry); err == nil {
				entry = name
			}
			return entry == wanted.Strings()[0]
		})
		if !whole && err == nil {
			err = fmt.Errorf("the task allows %s, and the pool's list does not", host)
		}
	}
	return granted, err
}
