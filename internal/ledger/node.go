package ledger

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

const (
	// HeartbeatEvery is how often a node calls Heartbeat.
	HeartbeatEvery = 2 * time.Second

	service = "paddock-node"
)

// ErrLost says that the node was declared lost: its leases have ended and its pool claims are gone.
var ErrLost = errors.New("this node was declared lost")

// Node is a node that may have leases. The record stays until the node is declared lost, so that
// allocators can reach a node whose Consul agent has gone.
type Node struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	ID      string `json:"id"`
	Addr    string `json:"addr"`
	// Lost is set from the declaration until the node's leases have all been ended.
	Lost bool `json:"lost,omitempty"`
}

func serviceID(nodeID string) string { return service + "-" + nodeID }

// Nodes keeps the addresses of the nodes, and their Consul checks.
type Nodes struct{ kv *client }

// Register announces a node, as a service whose check passes at once. It returns ErrLost while a
// declaration of loss is being carried out. Once it succeeds, the records say which of the node's
// leases still stand.
func (n *Nodes) Register(ctx context.Context, nodeID, addr string) error {
	host, portText, err := net.SplitHostPort(addr)
	if err != nil {
		return fmt.Errorf("register the node: %w", err)
	}
	port, err := strconv.Atoi(portText)
	if err != nil {
		return fmt.Errorf("register the node: the port of %q is not a number", addr)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = n.kv.consul.Agent().ServiceRegisterOpts(&consul.AgentServiceRegistration{
		ID: serviceID(nodeID), Name: service, Address: host, Port: port,
		Check: &consul.AgentServiceCheck{
			CheckID: serviceID(nodeID), Name: "Paddock heartbeat", Status: consul.HealthPassing,
			TTL: (3 * HeartbeatEvery).String(), DeregisterCriticalServiceAfter: "10m",
		},
	}, consul.ServiceRegisterOpts{}.WithContext(ctx))
	if err != nil {
		return fmt.Errorf("register the node with Consul: %w", err)
	}
	return update(ctx, n.kv, keyOf(nodesDir, nodeID), func(old stored[Node]) (*consul.KVTxnOp, error) {
		if old.value.Lost {
			return nil, fmt.Errorf("%w, and can return once an allocator has ended its leases", ErrLost)
		}
		return put(old.key, old.index, Node{Version: Version, Tenant: api.DefaultTenant, ID: nodeID, Addr: addr}), nil
	})
}

// Heartbeat keeps a node's check passing. After any error, ErrLost among them, the node must Register again.
func (n *Nodes) Heartbeat(ctx context.Context, nodeID string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := n.kv.consul.Agent().UpdateTTLOpts(serviceID(nodeID), "", consul.HealthPassing, options(ctx)); err != nil {
		return fmt.Errorf("pass the node's Consul check: %w", err)
	}
	lost, err := n.Lost(ctx, nodeID)
	if lost {
		return ErrLost
	}
	return err
}

// List lists the nodes, and returns the index of that list. Given an earlier index as after,
// it first waits a while for the list to change.
func (n *Nodes) List(ctx context.Context, after uint64) (nodes []Node, index uint64, err error) {
	return follow[Node](ctx, n.kv, nodesDir, after)
}

// Lost says whether a node has been declared lost, and has not returned.
func (n *Nodes) Lost(ctx context.Context, nodeID string) (bool, error) {
	record, err := get[Node](ctx, n.kv, keyOf(nodesDir, nodeID))
	return err == nil && (!record.exists() || record.value.Lost), err
}

// Passing returns the ids of the nodes whose Consul checks pass.
func (n *Nodes) Passing(ctx context.Context) (map[string]bool, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	entries, _, err := n.kv.consul.Health().Service(service, "", true, options(ctx))
	if err != nil {
		return nil, fmt.Errorf("reach Consul: %w", err)
	}
	passing := make(map[string]bool, len(entries))
	for _, entry := range entries {
		passing[strings.TrimPrefix(entry.Service.ID, serviceID(""))] = true
	}
	return passing, nil
}
