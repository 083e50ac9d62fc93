package api

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// The node classes that Paddock's own configuration and jobs use. Any other name works too.
const (
	ClassCPU = "cpu"
	ClassGPU = "gpu"
)

// DefaultPoolOf names the pool of a tenant's requests that name none: the one with the tenant's own name.
func DefaultPoolOf(tenant string) string { return cmp.Or(tenant, DefaultPool) }

// Pool counts the slots of one pool across the cluster.
type Pool struct {
	Name string `json:"name"`
	// Tenant has the name of the Nomad namespace of the pool's job.
	Tenant  string `json:"tenant"`
	Runtime string `json:"runtime"`
	// Template is what idle slots keep warm.
	Template string `json:"template"`
	Slots    int    `json:"slots"`
	Warm     int    `json:"warm"`
	Leased   int    `json:"leased"`
	// Waiting counts the requests queued at the allocator that answered.
	Waiting int `json:"waiting"`
	// Shape is what each sandbox gets. It is left out while that is not known.
	Shape Shape `json:"shape,omitzero"`
	// NodeClass is left out unless all of the pool's nodes have the same one.
	NodeClass string `json:"node_class,omitempty"`
	// GPUs is how many each sandbox gets.
	GPUs int `json:"gpus,omitempty"`
	// Scaling is nil for a pool whose size is its job's count.
	Scaling *PoolScaling `json:"scaling,omitempty"`
}

// PoolScaling is the state of a pool that grows and shrinks.
type PoolScaling struct {
	Min int `json:"min"`
	Max int `json:"max"`
	// Desired is the size that Nomad was last asked for.
	Desired int `json:"desired"`
	// Blocked says why the pool cannot be brought to the size that it should have.
	Blocked string `json:"blocked,omitempty"`
}

// Capacity is the most slots that the pool can have without a change to its job.
func (p Pool) Capacity() int {
	if p.Scaling == nil {
		return p.Slots
	}
	return max(p.Slots, p.Scaling.Max)
}

// PoolList is the reply of GET /v1/pools.
type PoolList struct {
	Pools []Pool `json:"pools"`
}

// PoolNeeds asks for any pool that has these. Numbers are the least that will do, and zero values ask for nothing.
type PoolNeeds struct {
	Runtime   string `json:"runtime,omitempty"`
	VCPUs     int    `json:"vcpus,omitempty"`
	MemoryMB  int    `json:"memory_mb,omitempty"`
	DiskMB    int    `json:"disk_mb,omitempty"`
	NodeClass string `json:"node_class,omitempty"`
	GPUs      int    `json:"gpus,omitempty"`
}

// Validate returns an *Error that names the first bad field.
func (n PoolNeeds) Validate() error {
	for _, number := range n.numbers(Pool{}) {
		if number.needed < 0 {
			return Errorf(CodeInvalid, "needs.%s must not be negative, and is %d", number.field, number.needed)
		}
	}
	return cmp.Or(checkText("needs.runtime", n.Runtime, maxNameBytes), checkText("needs.node_class", n.NodeClass, maxNameBytes))
}

type amount struct {
	field       string
	needed, has int
}

func (n PoolNeeds) numbers(p Pool) []amount {
	return []amount{
		{"vcpus", n.VCPUs, p.Shape.VCPUs},
		{"memory_mb", n.MemoryMB, p.Shape.MemoryMB},
		{"disk_mb", n.DiskMB, p.Shape.DiskMB},
		{"gpus", n.GPUs, p.GPUs},
	}
}

// Unmet says what keeps a pool from meeting the needs, or returns "". A pool with GPUs, or on their nodes,
// matches only needs that ask for that, so that an episode never slows inference by accident.
func (n PoolNeeds) Unmet(p Pool) string {
	var lacks []string
	if n.Runtime != "" && n.Runtime != p.Runtime {
		lacks = append(lacks, fmt.Sprintf("its runtime is %q, not %q", p.Runtime, n.Runtime))
	}
	for _, number := range n.numbers(p) {
		if number.has < number.needed {
			lacks = append(lacks, fmt.Sprintf("its %s is %d, under %d", number.field, number.has, number.needed))
		}
	}
	switch {
	case n.NodeClass != "" && p.NodeClass == "":
		lacks = append(lacks, fmt.Sprintf("its nodes are not all of class %q", n.NodeClass))
	case n.NodeClass != "" && p.NodeClass != n.NodeClass:
		lacks = append(lacks, fmt.Sprintf("its node_class is %q, not %q", p.NodeClass, n.NodeClass))
	case n.GPUs == 0 && p.GPUs > 0:
		lacks = append(lacks, "it has GPUs, and gpus asks for none")
	case n.GPUs == 0 && n.NodeClass == "" && p.NodeClass == ClassGPU:
		lacks = append(lacks, fmt.Sprintf("it is on GPU nodes, and node_class is not %q", ClassGPU))
	}
	return strings.Join(lacks, ", and ")
}

// Pools lists the cluster's pools.
func (c *Client) Pools(ctx context.Context) ([]Pool, error) {
	list, err := fetch[PoolList](ctx, c, to(routes.ListPools))
	return list.Pools, err
}

// Node is a machine as one tenant sees it: with that tenant's slots and no others.
type Node struct {
	// Name is Nomad's name for the node.
	Name      string `json:"name"`
	NodeClass string `json:"node_class,omitempty"`
	// Up says that the allocator that answered hears from it. If not, the counts are the last that it heard.
	Up    bool       `json:"up"`
	Pools []NodePool `json:"pools"`
}

// NodePool counts one pool's slots on one node.
type NodePool struct {
	Name   string `json:"name"`
	Slots  int    `json:"slots"`
	Warm   int    `json:"warm"`
	Leased int    `json:"leased"`
}

// NodeList is the reply of GET /v1/nodes.
type NodeList struct {
	Nodes []Node `json:"nodes"`
}

// Activity is the calls of one tenant that one allocator has answered lately.
type Activity struct {
	Tenant string `json:"tenant"`
	// The window from Since to Until is cut into steps of StepSeconds. The last one is not over.
	Since       time.Time `json:"since"`
	Until       time.Time `json:"until"`
	StepSeconds int       `json:"step_seconds"`
	// Operations has those that were called in the window, by name.
	Operations []Operation `json:"operations"`
}

// Operation is one kind of call over a window.
type Operation struct {
	Name  string `json:"name"`
	Total Tally  `json:"total"`
	// Steps has the steps in which a call ended, oldest first.
	Steps []Tally `json:"steps"`
}

// Tally sums up the calls that ended in a time that began At.
type Tally struct {
	At     time.Time `json:"at"`
	Calls  int       `json:"calls"`
	Errors int       `json:"errors"`
	// P50MS and P95MS are of the calls that succeeded, to within 5%, and 0 if none did.
	P50MS float64 `json:"p50_ms"`
	P95MS float64 `json:"p95_ms"`
}

// Nodes lists the nodes that have slots of the tenant's pools.
func (c *Client) Nodes(ctx context.Context) ([]Node, error) {
	list, err := fetch[NodeList](ctx, c, to(routes.ListNodes))
	return list.Nodes, err
}

// Activity returns the tenant's recent calls at the allocator that answers.
func (c *Client) Activity(ctx context.Context) (Activity, error) {
	return fetch[Activity](ctx, c, to(routes.GetActivity))
}
