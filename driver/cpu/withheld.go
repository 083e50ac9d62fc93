package cpu

import "time"

// interval is what a sandbox and its node did between two readings.
type interval struct {
	length time.Duration
	// ran and waited are sums over the sandbox's threads.
	ran, waited time.Duration
	// busiest is the longest that any one thread ran.
	busiest time.Duration
	// idle is the CPU time that nothing on the node used.
	idle time.Duration
}

// wanted returns the CPU time that the sandbox would have used, with so many cores to itself.
func (i interval) wanted(cores int) time.Duration {
	return min(i.ran+i.waited, time.Duration(cores)*i.length)
}

// withheld returns by how much other work set the sandbox back, against having so many cores to itself.
//
// Threads that wait only for each other add nothing: the sandbox then either got all its cores, or left some idle.
func (i interval) withheld(cores int) time.Duration {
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
