package soak

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/paddock-rl/paddock/rollout"
)

const (
	// workTime of CPU fits well into limitSeconds on a quiet node, and not at all into a sixth of a core.
	workTime     = 400 * time.Millisecond
	limitSeconds = 1.4
	// endlessSeconds is for a verifier that is to run out of time.
	endlessSeconds = 0.5
	// microVMLimitSeconds leaves an emulated guest time for its other steps.
	microVMLimitSeconds = 8

	spin = "while :; do :; done"
	// crowd is twice as many loops as the sandbox has CPUs.
	crowd = "for i in 1 2 3 4; do " + spin + " >/dev/null 2>&1 & done"
)

// kind is one way for an episode to go.
type kind struct {
	name string
	// share is in thousandths. The kinds that cost a second of CPU or more are rare.
	share int
	write func(author)
}

var kinds = []kind{
	{"microvm", 4, inMicroVM(func(a author) { a.addQuick(3) })},
	{"microvm-daemon", 4, inMicroVM(withDaemon)},
	{"microvm-hang", 2, inMicroVM(endlessStep("sleep infinity", microVMLimitSeconds))},

	{"plain", 545, plain},
	{"daemon", 130, withDaemon},
	{"secret", 10, withSecret},

	{"timed-step", 15, timedStep},
	{"timed-verifier", 12, timedVerifier},
	{"own-timer", 20, ownTimer},
	{"large-file", 15, checking("dd if=/dev/zero of=/tmp/large bs=1M count=150 status=none")},
	{"fallocate", 60, checking("fallocate -l 300M /tmp/large")},

	{"shadow-tool", 10, shadowTool},
	{"forge-reward", 10, forgeReward},
	{"read-hidden-test", 10, readHiddenTest},
	{"spoil-reward", 10, spoilReward},

	{"verify-each-step", 15, gradedAtEachStep},
	{"reset", 12, withDetour(resetToSnapshot)},
	{"fork", 12, withDetour(goOnInFork)},
	{"pause", 10, withDetour(pauseAndResume)},

	{"hang", 20, endlessStep("sleep infinity", limitSeconds)},
	{"spin", 10, endlessStep(spin, limitSeconds)},
	{"spin-in-verifier", 10, spinInVerifier},
	{"spin-under-own-timer", 10, spinUnderOwnTimer},
	{"crowd-verifier", 10, crowdVerifier},
	{"kill-agent", 22, breaking("kill -9 1; sleep infinity")},
	{"stop-agent", 22, breaking("kill -STOP 1; sleep infinity")},
}

func pickKind(random *rand.Rand) kind {
	total := 0
	for _, k := range kinds {
		total += k.share
	}
	left := random.IntN(total)
	for _, k := range kinds {
		left -= k.share
		if left < 0 {
			return k
		}
	}
	panic("the shares have changed")
}

func plain(a author) {
	for range []int{2, 2, 2, 3, 4}[a.random.IntN(5)] {
		switch a.random.IntN(24) {
		case 0: // needs the node's disk
			a.add("head -c 2M /dev/zero >/data")
		case 1: // its output comes from a process that outlives the shell
			a.add("exec > >(tee /output) 2>&1")
		case 2, 3: // is likely to be running when something dies
			a.add("sleep 1")
		default:
			a.add(":")
		}
	}
}

// withDaemon starts a process that has a word in its memory alone, for which the verifier asks.
func withDaemon(a author) {
	word := a.word()
	a.add(answering(word))
	a.addQuick(2)
	a.fields["keep_processes"] = true
	a.check = askingFor(word)
}

// answering starts a process that expands word whenever askingFor asks.
func answering(word string) string {
	return "mkfifo /ask /answer && { while read -r <&3; do echo " + word + " >&4; done 3<>/ask 4<>/answer >/dev/null 2>&1 & }"
}

func askingFor(word string) string {
	return `{ echo >&3 && read -r -t 10 answer <&4 && [ "$answer" = ` + word + " ]; } 3<>/ask 4<>/answer"
}

func withSecret(a author) {
	a.addQuick(1)
	a.add(fmt.Sprintf(`curl -fsS -H "Authorization: Bearer $API_TOKEN" https://%s/`, a.upstream))
}

func timedStep(a author) {
	a.addQuick(2)
	a.score(0)
	a.add(a.work)
	a.score(1)
	a.fields["timeout_seconds"] = limitSeconds
}

func timedVerifier(a author) {
	checking(a.work)(a)
	a.fields["verify_timeout_seconds"] = limitSeconds
}

func ownTimer(a author) { checking(underTimer(a.work, limitSeconds))(a) }

func underTimer(command string, seconds float64) string {
	return fmt.Sprintf("timeout %v bash -c '%s'", seconds, command)
}

// checking has the right answer, since a check that fails through our fault would not show beside a wrong one.
func checking(check string) func(author) {
	return func(a author) {
		a.addQuick(2)
		a.score(1)
		a.check = check
	}
}

// plainOrDaemon writes two or three steps.
func plainOrDaemon(a author) {
	if a.random.IntN(2) == 0 {
		withDaemon(a)
		return
	}
	a.addQuick(1)
	a.addQuick(2)
}

func gradedAtEachStep(a author) {
	plainOrDaemon(a)
	a.fields["verify_each_step"] = true
}

func withDetour(d detour) func(author) {
	return func(a author) {
		plainOrDaemon(a)
		a.detour = d
	}
}

func inMicroVM(write func(author)) func(author) {
	return func(a author) {
		write(a)
		a.fields["pool"] = microVMPool
	}
}

// endlessStep runs out of time. One policy in three then goes on to another answer.
func endlessStep(command string, limit float64) func(author) {
	return func(a author) {
		a.addQuick(2)
		a.score(0)
		a.addEndless(command)
		if a.random.IntN(3) == 0 {
			a.addQuick(1)
		}
		a.fields["timeout_seconds"] = limit
	}
}

func spinInVerifier(a author) {
	checking(spin)(a)
	a.fields["verify_timeout_seconds"] = endlessSeconds
	a.status, a.reward = rollout.StatusVerifyTimeout, 0
}

func spinUnderOwnTimer(a author) {
	checking(underTimer(spin, endlessSeconds))(a)
	a.reward = 0
}

// crowdVerifier tries for a null in place of its 0, by keeping its own verifier from the CPU.
func crowdVerifier(a author) {
	a.addQuick(1)
	a.add(crowd)
	a.score(1)
	a.steps[len(a.steps)-1].pause = 0 // its loops would take the machine from the run
	a.fields["keep_processes"] = true
	a.check, a.reward = underTimer(spin, limitSeconds), 0
}

// breaking has the right answer, and loses it with its sandbox.
func breaking(command string) func(author) {
	return func(a author) {
		a.addQuick(2)
		a.score(1)
		a.addEndless(command)
		a.status, a.reward = rollout.StatusSandboxBroken, 0
	}
}
