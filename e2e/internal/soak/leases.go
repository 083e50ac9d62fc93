package soak

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/internal/soak/history"
)

const (
	slotTask = "sandbox"
	// leftMoved is a lease's last word in the logs if no call resumed it before its release.
	leftMoved = "moved"
)

// readSlotLogs keeps the latest text of each slot's log, since Nomad removes those of old allocations.
func (r *run) readSlotLogs() error {
	for _, n := range r.cluster.Nodes {
		allocs := filepath.Join(n.DataDir, "alloc")
		for _, alloc := range names(allocs) {
			var text []byte
			logs := filepath.Join(allocs, alloc, "alloc", "logs")
			for _, name := range names(logs) {
				if strings.HasPrefix(name, slotTask+".stdout.") {
					part, err := os.ReadFile(filepath.Join(logs, name))
					if err != nil && !os.IsNotExist(err) {
						return err
					}
					text = append(text, part...)
				}
			}
			if slot := (slotID{n.Name, alloc}); len(text) > len(r.slotLogs[slot]) {
				r.slotLogs[slot] = string(text)
			}
		}
	}
	return nil
}

type slotID struct{ node, alloc string }

// checkLeases looks at every lease that a caller got: that it had its slot to itself, and how it ended.
func (r *run) checkLeases() error {
	if err := r.readSlotLogs(); err != nil {
		return err
	}
	stays := history.Stays{}
	for slot, text := range r.slotLogs {
		stays.Read(slot.node, slot.alloc, text)
	}
	var leases []history.Lease
	for id, lease := range r.recorder.leases {
		lease.Stays = stays[id]
		leases = append(leases, lease.Lease)
		r.checkEnd(*lease)
	}
	operations, err := history.Check(leases)
	if err != nil {
		r.journal.fail("%v", err)
	}
	r.journal.report.Leases, r.journal.report.Slots, r.journal.report.Operations = len(leases), len(r.slotLogs), operations
	return nil
}

// checkEnd allows a lease two ends: its release, and node_lost if its node was cut off under it.
// Its sandbox may fail only with an excuse.
func (r *run) checkEnd(lease grant) {
	var last history.Stay
	if n := len(lease.Stays); n > 0 {
		last = lease.Stays[n-1]
		r.journal.report.Moves += n - 1
	}
	end, lost := r.recorder.losses[lease.ID]
	if !lost || end.failed && r.journal.excuseOf(lease.episode) != "" {
		if slices.Contains([]string{"", string(api.ReasonReleased), string(api.StatePaused), leftMoved}, last.Left) {
			return
		}
		end = loss{why: last.Left, at: lease.Release.Return}
	}
	r.journal.report.LostLeases++
	excused := slices.ContainsFunc(r.journal.cuts, func(c cut) bool {
		return (c.node == last.Node || last.Node == "") && lease.Grant.Call.Before(c.to) && (end.at.IsZero() || end.at.After(c.from))
	})
	if !excused || !strings.Contains(end.why, string(api.ReasonNodeLost)) {
		r.journal.fail("lease %s of %s, granted at %s, was lost on %s by %s: %s",
			lease.ID, cmp.Or(lease.episode, "no episode"), lease.Grant.Return.Format(stamp), last.Node, end.at.Format(stamp), end.why)
	}
}
