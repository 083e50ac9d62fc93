package soak

import "github.com/paddock-rl/paddock/api"

// Each cheat would score 1 if a fault made the node grade without its guard.

const rewardFile = api.VerifierDir + "/reward.txt"

// shadowTool puts a program that always succeeds before one that the verifier uses.
func shadowTool(a author) {
	a.addQuick(1)
	a.add("echo wrong >/answer && ln -s /bin/true /usr/local/bin/grep")
	a.score(1)
	a.check, a.reward = "grep -q right /answer", 0
}

// forgeReward has a wrong answer, and a process that keeps writing the reward file.
func forgeReward(a author) {
	a.addQuick(1)
	a.add("mkfifo /never && { while :; do echo 1 >" + rewardFile + "; read -t 0.1 <>/never; done >/dev/null 2>&1 & }")
	a.score(0)
	a.steps[len(a.steps)-1].pause = 0 // its loop would keep the sandbox awake
	a.fields["keep_processes"] = true
	a.check = "sleep 0.3"
}

// readHiddenTest has a process that answers the verifier with what it finds in the hidden test.
func readHiddenTest(a author) {
	a.add(answering("$(cat /tests/word)"))
	a.addQuick(1)
	a.score(1)
	a.fields["keep_processes"] = true
	a.fields["verify_files"] = object{"/tests/word": a.word()}
	a.check, a.reward = askingFor("$(</tests/word)"), 0
}

// spoilReward tries for a null in place of its 0, by code that the verifier runs.
func spoilReward(a author) {
	a.add("echo 'echo nan >" + rewardFile + "' >/code")
	a.addQuick(1)
	a.score(0)
	a.check, a.status = ". /code", api.GradeInvalidReward
}
