package instance

import (
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Gauge is what a sandbox has used, by the host's count.
type Gauge struct {
	sandbox.Usage
	// Slept counts from Open.
	Slept  time.Duration
	Asleep bool
}

// naps adds up the time for which a sandbox has slept, and keeps its counters meanwhile.
type naps struct {
	since time.Time
	total time.Duration
	// last is the latest reading. It is final for the nap that began at readIn.
	last   Gauge
	readIn time.Time
}

// Gauge never wakes the sandbox, and reads the counters of a sleeping one only once. When they have gone it repeats the last ones.
func (b *Instance) Gauge() Gauge {
	b.mu.Lock()
	defer b.mu.Unlock()
	if asleep, nap := b.asleep, b.naps.since; !asleep || !b.naps.readIn.Equal(nap) {
		b.mu.Unlock() // no call waits for the files
		usage, err := b.sandbox.Usage()
		b.mu.Lock()
		if last := &b.naps.last; err == nil && usage.CPU() >= last.CPU() { // not overtaken
			last.Usage = usage
		}
		if err == nil && asleep {
			b.naps.readIn = nap
		}
	}
	gauge := b.naps.last
	if gauge.Slept, gauge.Asleep = b.naps.total, b.asleep; b.asleep {
		gauge.Slept += time.Since(b.naps.since)
	}
	return gauge
}
