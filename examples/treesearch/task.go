package main

import (
	_ "embed"

	"github.com/paddock-rl/paddock/api"
)

var (
	//go:embed shop.py
	buggyModule string
	//go:embed hidden_tests.py
	hiddenTests string
)

const workDir = "/work"

// setUp is what an episode runs before its first move.
var setUp = []api.ExecRequest{
	{Program: api.Program{Argv: []string{"mkdir", "-p", workDir}}},
	{Program: api.Program{Command: "cat >shop.py", Cwd: workDir}, Stdin: buggyModule},
	{Program: api.Program{Command: "python3 -m py_compile shop.py", Cwd: workDir}},
}

// grading is run in a copy, so no sandbox of the search ever holds the tests.
var grading = api.GradeRequest{
	Cwd: workDir,
	// Files tells the node how the task starts, so that it can try the verifier without any move.
	Files:       map[string]string{"shop.py": buggyModule},
	VerifyFiles: map[string]string{"/tests/hidden_tests.py": hiddenTests},
	Verify:      "python3 /tests/hidden_tests.py",
}

// move gives a function of shop.py a new return value.
type move struct{ function, returns string }

// proposals stands in for a policy. It has the moves to try at each depth of the tree.
var proposals = [][]move{
	{
		{"discounted", "cents * percent // 100"},
		{"discounted", "cents - cents * percent // 100"},
		{"discounted", "cents * (100 - percent) // 100"},
	},
	{
		{"boxes", "items // per_box + 1"},
		{"boxes", "-(-items // per_box)"},
		{"boxes", "items % per_box"},
	},
	{
		{"best_sellers", "sorted(sold, key=sold.get, reverse=True)[:count]"},
		{"best_sellers", "sorted(sold, key=sold.get)[:count]"},
		{"best_sellers", "list(sold)[:count]"},
	},
}

func (m move) String() string { return m.function + ": return " + m.returns }

func (m move) command() api.ExecRequest {
	script := "/^def " + m.function + "(/,/return/ s|return .*|return " + m.returns + "|"
	return api.ExecRequest{Program: api.Program{Argv: []string{"sed", "-i", script, "shop.py"}, Cwd: workDir}}
}
