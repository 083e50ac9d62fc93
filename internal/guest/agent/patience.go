package agent

// patience bounds the wait for a process by the chances that it has had, since the clock runs on while a busy
// node keeps it from the CPU. The waiter looks at the process every so often, and says whether it had a chance
// since the last look. A look without one counts for a fraction, which ends the wait for a process that is stuck.
type patience int

// looksPerChance is how many looks without a chance count as much as one with.
const looksPerChance = 5

func patienceFor(chances int) patience { return patience(chances * looksPerChance) }

func (p *patience) look(hadChance bool) {
	if hadChance {
		*p -= looksPerChance
	} else {
		*p--
	}
}

func (p *patience) spent() bool { return *p <= 0 }
