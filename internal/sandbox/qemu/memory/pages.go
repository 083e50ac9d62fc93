package memory

import (
	"iter"
	"math/bits"
)

// Pages is a set of page numbers, as a bitmap with the lowest bit first.
type Pages []byte

// newPages rounds the bitmap up to whole pages, so that those which follow it in a file are aligned.
func newPages(n int) Pages {
	const perPage = 8 * pageBytes
	return make(Pages, (n+perPage-1)/perPage*pageBytes)
}

func (p Pages) add(page int)      { p[page/8] |= 1 << (page % 8) }
func (p Pages) has(page int) bool { return p[page/8]&(1<<(page%8)) != 0 }

// Bytes is the size of the pages in the set.
func (p Pages) Bytes() (n int64) {
	for _, b := range p {
		n += int64(bits.OnesCount8(b)) * pageBytes
	}
	return n
}

// runs yields the start and end of each run in [from, to) that is in the set, or that is not.
func (p Pages) runs(from, to int, in bool) iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for start := from; start < to; start++ {
			end := start
			for end < to && p.has(end) == in {
				end++
			}
			if end > start && !yield(start, end) {
				return
			}
			start = end
		}
	}
}
