package nodeapi

import (
	"time"

	"github.com/paddock-rl/paddock/api"
)

// Snapshot is all that is needed to start a sandbox from a snapshot.
type Snapshot struct {
	api.Snapshot
	// Digest names it in the store. It is empty until it is durable.
	Digest string `json:"digest,omitempty"`
	// NodeID is the node that took it, or empty if that lost it.
	NodeID string `json:"node_id"`
	// Hidden marks one that was made for a fork, a pause or a checkpoint, and that callers never see.
	Hidden bool `json:"hidden,omitempty"`
	// Env is its lease's own environment, without the pool's.
	Env map[string]string `json:"env,omitempty"`
	// Disturbed is its lease's list at the time. It also has connection_cut if the sandbox had connections, since a copy loses them.
	Disturbed []string `json:"disturbed,omitempty"`
}

// Lineage is the id that a later snapshot of a sandbox restored from s has as its parent.
func (s Snapshot) Lineage() string {
	if s.Hidden {
		return s.Parent
	}
	return s.ID
}

// Saved is what travels with a lease that has no node, besides its request.
type Saved struct {
	// Snapshot is the id of its sandbox. It is empty if the lease lost its node before any checkpoint.
	Snapshot string `json:"snapshot,omitempty"`
	// Began is the egress list that the lease began with.
	Began []string      `json:"began"`
	TTL   time.Duration `json:"ttl"`
	Step  int           `json:"step"`
	At    time.Time     `json:"at"`
	// Left is what remains of the TTL of a lease that is moving, and otherwise 0.
	Left time.Duration `json:"left,omitempty"`
	// Failed is set, and Snapshot empty, if the lease had failed when it was moved.
	Failed *Failure `json:"failed,omitempty"`
}

// Failure is why a lease has no sandbox.
type Failure struct {
	Reason    api.Reason `json:"reason"`
	Detail    string     `json:"detail"`
	Disturbed []string   `json:"disturbed,omitempty"`
}

// Narrowed is an egress list that was set after a lease's last checkpoint. A rollback gets no more.
type Narrowed struct {
	Allow []string  `json:"allow"`
	At    time.Time `json:"at"`
}

// Volume is a mount, and the directory below the node's volume_dir that it shows.
type Volume struct {
	api.VolumeMount
	Dir string `json:"dir"`
}

// ForkRequest asks for a hidden snapshot of a lease, for its children to start from.
type ForkRequest struct {
	Lease Route `json:"lease"`
	// Keep is how long it must last even if no lease refers to it.
	Keep time.Duration `json:"keep"`
	// Remote says that other nodes will need it, so that it should go to the store at once.
	Remote bool `json:"remote"`
	// DropConnections is that of api.ForkRequest.
	DropConnections bool `json:"drop_connections,omitempty"`
}

// RemoveVolumeRequest names a directory below the node's volume_dir.
type RemoveVolumeRequest struct {
	Dir string `json:"dir"`
}
