package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// heldLease is the part of a driver's record that says whose a sandbox is. The API does not.
type heldLease struct {
	View    api.Lease `json:"view"`
	Sandbox string    `json:"sandbox"`
}

// killStub kills one stub process of one episode's sandbox, as an operator or a daemon of the host might.
// It takes an episode whose verifier needs a background process, if there is one.
func (r *run) killStub(seed uint64) action {
	return func(ctx context.Context, _ time.Duration) error {
		random := rand.New(rand.NewPCG(seed, 0))
		return await(ctx, func(context.Context) error {
			harmed := func(l heldLease) bool { return r.journal.excuseOf(l.View.Labels[taskLabel]) != "" }
			leases := shuffled(random, slices.DeleteFunc(r.episodeLeases(), harmed)...)
			if len(leases) == 0 {
				return errors.New("no episode has a sandbox")
			}
			daemon := slices.IndexFunc(leases, func(l heldLease) bool { return strings.HasSuffix(l.View.Labels[taskLabel], "-daemon") })
			victim := leases[max(daemon, 0)]
			stubs := r.sandboxes()[victim.Sandbox].stubs
			if len(stubs) == 0 {
				return fmt.Errorf("the sandbox of lease %s has no stub", victim.View.ID)
			}
			id, stub := victim.View.Labels[taskLabel], stubs[random.IntN(len(stubs))]
			r.journal.excuse(id, fmt.Sprintf("the host killed its stub %d in lease %s at %s", stub.pid, victim.View.ID, time.Now().Format(stamp)))
			if err := stub.kill(); err != nil {
				return err
			}
			r.journal.say("  killed process %d, in lease %s of episode %s", stub.pid, victim.View.ID, id)
			return nil
		})
	}
}

// episodeLeases returns those that run in gVisor now.
func (r *run) episodeLeases() (leases []heldLease) {
	for _, n := range r.cluster.Nodes {
		dir := filepath.Join(n.StateDir, "leases")
		for _, name := range names(dir) {
			var record struct{ State struct{ State heldLease } }
			text, _ := os.ReadFile(filepath.Join(dir, name, "lease.json")) // it may have ended
			_ = json.Unmarshal(text, &record)
			if l := record.State.State; l.Sandbox != "" && l.View.Pool == pool && l.View.Labels[taskLabel] != "" {
				leases = append(leases, l)
			}
		}
	}
	return leases
}

// kill takes hold of the pid before it checks that it still is this process, so that it can hit no other.
func (p process) kill() error {
	held, err := os.FindProcess(p.pid)
	if err != nil {
		return err
	}
	defer func() { _ = held.Release() }()
	if now := readProcess(p.dir()); now.parent != p.parent || now.program != p.program {
		return fmt.Errorf("process %d has ended", p.pid)
	}
	return held.Kill()
}
