package placement

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
)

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
