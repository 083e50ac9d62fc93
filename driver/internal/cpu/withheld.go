package cpu

import "time"

// interval is what a sandbox and its node did between two readings.
type interval struct {
	length time.Duration
	// ran and waited are sums over the sandbox's threads.
	ran, waited time.Duration
	// busiest is the longest that any one thread ran.
	busiest time.Duration
	// longest is the longest that any one thread ran and waited.
	longest time.Duration
	// runnableEnds is at how many of the two readings a thread wanted the CPU.
	runnableEnds int
	// idle is the CPU time that nothing on the node used.
	idle time.Duration
}

// wanted returns the CPU time that the sandbox would have used, with so many cores to itself.
func (i interval) wanted(cores int) time.Duration {
	return min(i.ran+i.waited, time.Duration(cores)*i.length)
}

// withheld returns by how much other work set the sandbox back, against having so many cores to itself.
//
// The sums do not tell threads that waited one after another, for others, from a burst of threads that waited for each
// other and then slept. The readings do: they come at moments that the guest cannot foresee, and mostly find the second
// kind asleep. So the estimate stands only if they found the sandbox runnable at so many ends.
func (i interval) withheld(cores, ends int) time.Duration {
	if i.runnableEnds >= ends {
		return i.estimate(cores)
	}
	// This much of one thread's wait was certainly not for the sandbox's own threads.
	certain := max(0, i.longest-i.ran)
	return min(i.estimate(cores), certain)
}

// estimate gives nothing to a sandbox that got all its cores, or that left some idle.
func (i interval) estimate(cores int) time.Duration {
	wanted := i.wanted(cores)
	short := wanted - i.ran - i.idle
	if short <= 0 {
		return 0
	}
	// Several threads at once make up for a shortfall in less time than one.
	threads := max(1, float64(wanted)/float64(i.length))
	withheld := time.Duration(float64(short) / threads)
	// A runtime's helper threads wait long for short turns, and so look like parallel work. But no number of cores
	// would have made the busiest thread faster.
	return min(withheld, max(0, i.length-i.busiest))
}
