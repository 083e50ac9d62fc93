package api

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// Usage is what a lease's present sandbox has used of its shape.
type Usage struct {
	VCPUs int `json:"vcpus"`
	// CPUMS is the CPU time so far, as the host counts it.
	CPUMS int64 `json:"cpu_ms"`
	// MemoryBytes and DiskBytes are as the guest counts them.
	MemoryBytes      int64 `json:"memory_bytes"`
	MemoryLimitBytes int64 `json:"memory_limit_bytes"`
	DiskBytes        int64 `json:"disk_bytes"`
	DiskLimitBytes   int64 `json:"disk_limit_bytes"`
}

// Account is a user of a sandbox.
type Account = wiretypes.Account

// Account looks up a user of the sandbox, or the template's if user is empty.
func (c *Client) Account(ctx context.Context, lease, user string) (Account, error) {
	return fetch[Account](ctx, c, to(routes.GetAccount, lease).withQuery(optional("user", user)))
}

// Usage reads what the sandbox has used of its shape.
func (c *Client) Usage(ctx context.Context, lease string) (Usage, error) {
	return fetch[Usage](ctx, c, to(routes.GetUsage, lease))
}

// Consumption is what leases have used, as their hosts measured it. Its figures add up over leases and over time.
type Consumption struct {
	// Leases counts those that began. Those of template builds are left out, and a resume does not count.
	Leases int64 `json:"leases"`
	Resets int64 `json:"resets"`
	// SlotSeconds is the time for which slots were leased, and StandbySeconds the part in which no sandbox ran in them.
	SlotSeconds    float64 `json:"slot_seconds"`
	StandbySeconds float64 `json:"standby_seconds"`
	// UnleasedSeconds is the time for which slots stood with no lease.
	UnleasedSeconds float64 `json:"unleased_seconds"`
	CPUSeconds      float64 `json:"cpu_seconds"`
	// MemoryGiBSeconds includes StandbyGiBSeconds, the part in standby.
	MemoryGiBSeconds  float64 `json:"memory_gib_seconds"`
	StandbyGiBSeconds float64 `json:"standby_gib_seconds"`
}

// Add adds more to c.
func (c *Consumption) Add(more Consumption) {
	c.Leases += more.Leases
	c.Resets += more.Resets
	c.SlotSeconds += more.SlotSeconds
	c.StandbySeconds += more.StandbySeconds
	c.UnleasedSeconds += more.UnleasedSeconds
	c.CPUSeconds += more.CPUSeconds
	c.MemoryGiBSeconds += more.MemoryGiBSeconds
	c.StandbyGiBSeconds += more.StandbyGiBSeconds
}

// What usage can be summed by. A label's key follows ByLabel.
const (
	ByTenant = "tenant"
	ByPool   = "pool"
	ByLease  = "lease"
	ByLabel  = "label:"
)

// AllTenants stands for every tenant in a UsageQuery.
const AllTenants = "*"

// UsageQuery selects usage, and says how to sum it.
type UsageQuery struct {
	// Since and Until are widened to whole hours. By default the period ends now, and lasts a day.
	Since, Until time.Time
	// By has what the rows differ in. With none there is one row at most.
	By []string
	// Tenant is the token's own by default. Any other, and AllTenants, needs ScopeAdmin.
	Tenant string
	// Pool, Lease and Labels select if they are set. The last two leave unleased time out.
	Pool, Lease string
	Labels      map[string]string
}

// Validate returns an *Error that names the first bad field.
func (q UsageQuery) Validate() error {
	if len(q.By) > MaxLabels {
		return Errorf(CodeInvalid, "by has %d entries; the limit is %d", len(q.By), MaxLabels)
	}
	for _, by := range q.By {
		if key, isLabel := strings.CutPrefix(by, ByLabel); isLabel {
			if err := CheckLabels("by", map[string]string{key: ""}); err != nil {
				return err
			}
		} else if !slices.Contains([]string{ByTenant, ByPool, ByLease}, by) {
			return Errorf(CodeInvalid, "by must be tenant, pool, lease or label:KEY, not %.60q", by)
		}
	}
	until := q.Until
	if until.IsZero() {
		until = time.Now()
	}
	if !q.Since.IsZero() && q.Since.After(until) {
		return Errorf(CodeInvalid, "since must not be after until, which is now by default")
	}
	return CheckLabels("label", q.Labels)
}

// UsageReport is the reply of GET /v1/usage.
type UsageReport struct {
	// Since and Until bound the period that was summed.
	Since time.Time  `json:"since"`
	Until time.Time  `json:"until"`
	Rows  []UsageRow `json:"rows"`
}

// UsageRow is one sum.
type UsageRow struct {
	// Group has a value for each entry of the query's By, but none for a label that the leases lack.
	Group map[string]string `json:"group"`
	// Unleased marks a row of slots with no lease. Only sums by lease or by label keep those apart.
	Unleased bool        `json:"unleased,omitempty"`
	Used     Consumption `json:"used"`
}

// SumUsage sums what leases and pools have used. It can lag a minute behind.
func (c *Client) SumUsage(ctx context.Context, q UsageQuery) (UsageReport, error) {
	query := labelQuery(q.Labels)
	query["by"] = q.By
	for name, value := range map[string]string{"tenant": q.Tenant, "pool": q.Pool, "lease": q.Lease} {
		if value != "" {
			query.Set(name, value)
		}
	}
	for name, at := range map[string]time.Time{"since": q.Since, "until": q.Until} {
		if !at.IsZero() {
			query.Set(name, at.UTC().Format(time.RFC3339Nano))
		}
	}
	return fetch[UsageReport](ctx, c, to(routes.SumUsage).withQuery(query))
}
