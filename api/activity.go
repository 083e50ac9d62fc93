package api

import (
	"context"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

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
