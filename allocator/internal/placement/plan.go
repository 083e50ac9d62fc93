// Package placement decides whose turn it is for a pool's free slots, and on which nodes.
// It does no I/O and takes no lock.
package placement

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"math"
	"slices"
)

// Offer is what one node has of one pool.
type Offer struct {
	Node        string
	Slots, Free int
	// Warm counts the sandboxes that stand ready, by template digest.
	Warm map[string]int
	// Cached has the digests of the templates that the node need not fetch.
	Cached map[string]bool
	// LowestFree is the least index among the free slots.
	LowestFree int
	// Saturated says that the node's sandboxes wait for the CPU, and ShortOfDisk that a new one could run it out of disk.
	Saturated, ShortOfDisk bool
}

// strain ranks nodes by the harm that they may do an episode. A wait only slows it, and a full disk can make it fail.
func (o *Offer) strain() int {
	switch {
	case o.ShortOfDisk:
		return 2
	case o.Saturated:
		return 1
	default:
		return 0
	}
}

func (o Offer) fetches(digest string) int {
	if o.Cached[digest] {
		return 0
	}
	return 1
}

// bid is an offer as one request sees it.
type bid struct {
	*Offer
	index, take, warm, fetches int
}

// bestBid needs an offer with a free slot that is not used.
func bestBid(offers []Offer, used []bool, count int, digest string) (best bid) {
	for i := range offers {
		o := &offers[i]
		take := min(o.Free, count)
		// Looking the digest up is most of the cost, and most offers would lose even if they were warm.
		b := bid{Offer: o, index: i, take: take, warm: take}
		if used[i] || take == 0 || best.Offer != nil && !b.beats(best) {
			continue
		}
		b.warm, b.fetches = min(o.Warm[digest], take), o.fetches(digest)
		if best.Offer == nil || b.beats(best) {
			best = b
		}
	}
	return best
}

func (a bid) beats(b bid) bool {
	order := cmp.Or(
		a.strain()-b.strain(),
		b.take-a.take,
		b.warm-a.warm,
		a.fetches-b.fetches,
		(a.Slots-a.Free)*b.Slots-(b.Slots-b.Free)*a.Slots,
		a.LowestFree-b.LowestFree,
	)
	return order < 0 || order == 0 && a.Node < b.Node
}

// Part is one node's share of a plan.
type Part struct {
	Node  string
	Count int
}

// Plan spreads count slots over as few nodes as possible, or returns nil if too few are free.
// A node that is saturated or short of disk comes after all others.
// Otherwise it prefers a node that is warm for the template, then one that has it cached, then the least loaded,
// then the lowest index.
//
// The parts are in the order of their nodes. Allocators that take holds in that order meet at
// the first node that they share, where one of them wins.
func Plan(offers []Offer, count int, digest string) []Part {
	free := 0
	for _, offer := range offers {
		free += offer.Free
	}
	if free < count {
		return nil
	}
	var parts []Part
	used := make([]bool, len(offers))
	for count > 0 {
		best := bestBid(offers, used, count, digest)
		parts, count = append(parts, Part{Node: best.Node, Count: best.take}), count-best.take
		used[best.index] = true
	}
	slices.SortFunc(parts, func(a, b Part) int { return cmp.Compare(a.Node, b.Node) })
	return parts
}

// Home returns the node that should hold a template before it is leased, or "" if there is no offer.
// That is one that has it already, if any. Otherwise nodes get templates in proportion to their
// slots, by rendezvous hashing, so that every allocator picks the same node each time.
func Home(offers []Offer, digest string) string {
	var best Offer
	most := math.Inf(-1)
	for _, offer := range offers {
		sum := sha256.Sum256([]byte(offer.Node + " " + digest))
		uniform := (float64(binary.BigEndian.Uint32(sum[:])) + 0.5) / (1 << 32)
		score := float64(offer.Slots) / -math.Log(uniform)
		if has, had := offer.Cached[digest], best.Cached[digest]; has && !had || has == had && score > most {
			best, most = offer, score
		}
	}
	return best.Node
}
