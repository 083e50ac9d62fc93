package qemu

import (
	"math"
	"sync"
	"time"
)

// tscKHz is the rate of the host's time stamp counter. An emulated guest reads that very counter, and
// has nothing sound to measure it against: left to try, its kernel hangs. The host's kernel does not
// tell the rate, and the "cpu MHz" that it does tell is another on most hardware.
var tscKHz = sync.OnceValue(func() int {
	began, first := sampleTSC()
	time.Sleep(50 * time.Millisecond) // The error is some 50 ns in this.
	ended, last := sampleTSC()
	return int(math.Round(float64(last-first) / ended.Sub(began).Seconds() / 1000))
})

// sampleTSC reads both clocks at once: of many tries, it takes the one that was least interrupted.
func sampleTSC() (at time.Time, count uint64) {
	best := uint64(math.MaxUint64)
	for range 100 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if took := after - before; took < best {
			best, at, count = took, now, before+took/2
		}
	}
	return at, count
}
