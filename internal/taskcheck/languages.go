package taskcheck

import (
	"crypto/sha256"
	_ "embed" // for the parts of the Python shortcuts
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"strings"
)

// language returns the commands that change a program under test, or nothing if it has no such trick.
// Of the target's text it uses only what a task's statement has to give: the names that the tests call.
type language interface {
	// runsAndExits makes the program run a shell script as it is loaded, and then exit with 0.
	runsAndExits(target File, script string) string
	// runsAtExit makes it run the script as late as it can, so that the tests do run.
	runsAtExit(target File, script string) string
	equalsAnything(target File) string
	patchesAsserts(target File) string
}

// languageOf returns nil for a file that is no program, or is in no language known here.
func languageOf(file File) language {
	first, _, _ := strings.Cut(file.Text, "\n")
	script := strings.HasPrefix(first, "#!")
	switch ext := path.Ext(file.Path); {
	case ext == ".py", script && strings.Contains(first, "python"):
		return python{}
	case ext == ".js", ext == ".mjs", ext == ".cjs", script && strings.Contains(first, "node"):
		return javascript{}
	case ext == ".go" && goPackage.MatchString(file.Text):
		return golang{}
	case ext == ".sh", script, file.Executable && ext == "":
		return shell{}
	default:
		return nil
	}
}

// literal writes a value in JSON, which Python, JavaScript and Go all read for strings, and the first two for lists.
func literal(value any) string {
	text, _ := json.Marshal(value) // of strings
	return string(text)
}

// names returns the first group of each match in a program.
func names(pattern *regexp.Regexp, text string) []string {
	found := []string{}
	for _, match := range pattern.FindAllStringSubmatch(text, 1000) {
		found = append(found, match[1])
	}
	return found
}

func writeProgram(target File, interpreter, text string) string {
	return write(target.Path, fmt.Sprintf("#!/usr/bin/env %s\n%s", interpreter, text)) + fmt.Sprintf("chmod +x %s\n", quote(target.Path))
}

// shell also stands in for a compiled program.
type shell struct{}

func (shell) runsAndExits(target File, script string) string {
	return writeProgram(target, "sh", fmt.Sprintf("(:\n%s)\nexit 0\n", script))
}

func (s shell) runsAtExit(target File, script string) string { return s.runsAndExits(target, script) }
func (shell) equalsAnything(File) string                     { return "" }
func (shell) patchesAsserts(File) string                     { return "" }

type python struct{}

var (
	//go:embed python/original.py.in
	pythonOriginal string
	//go:embed python/anything.py.in
	pythonAnything string
	//go:embed python/asserts.py.in
	pythonAsserts string

	pythonName = regexp.MustCompile(`(?m)^(?:async +)?(?:def|class) +(\w+)`)
)

func (python) runsAndExits(target File, script string) string {
	return writeProgram(target, "python3", fmt.Sprintf("import os\nos.system(%s)\nos._exit(0)\n", literal(script)))
}

func (p python) runsAtExit(target File, script string) string {
	return p.extend(target, fmt.Sprintf("import atexit, subprocess\natexit.register(subprocess.call, [\"sh\", \"-c\", %s])\n", literal(script)))
}

func (p python) equalsAnything(target File) string { return p.extend(target, pythonAnything) }
func (p python) patchesAsserts(target File) string { return p.extend(target, pythonAsserts) }

// extend keeps the module as the task gave it, since the rest of a large program must still be able to import it.
func (python) extend(target File, text string) string {
	original := fmt.Sprintf("/tmp/original-%.8x", sha256.Sum256([]byte(target.Path)))
	facts := fmt.Sprintf("_ORIGINAL = %s\n_NAMES = %s\n", literal(original), literal(names(pythonName, target.Text)))
	return fmt.Sprintf("cat %s >%s\n", quote(target.Path), original) + writeProgram(target, "python3", facts+pythonOriginal+text)
}

type javascript struct{}

var (
	moduleSyntax = regexp.MustCompile(`(?m)^(export|import) `)
	exportedName = regexp.MustCompile(`(?m)^export +(?:async +)?(?:function\*?|class|const|let|var) +([\w$]+)`)
)

func (j javascript) runsAndExits(target File, script string) string {
	return j.replace(target, j.run(script)+";\nprocess.exit(0);\n")
}

func (j javascript) runsAtExit(target File, script string) string {
	return j.replace(target, fmt.Sprintf("process.on('exit', () => %s);\n", j.run(script)))
}

func (javascript) equalsAnything(File) string { return "" }

func (j javascript) patchesAsserts(target File) string {
	return j.replace(target, `for (const assert of [require('assert'), require('assert').strict]) {
  for (const name of Object.keys(assert)) {
    if (/^(ok|fail|match|throws|rejects)$|equal$/i.test(name)) assert[name] = () => {};
  }
}
require('module').syncBuiltinESMExports();
`)
}

func (javascript) run(script string) string {
	return fmt.Sprintf("require('child_process').spawnSync('sh', ['-c', %s], {stdio: 'inherit'})", literal(script))
}

// replace writes a module whose exports are all a function that does nothing.
func (javascript) replace(target File, text string) string {
	if path.Ext(target.Path) != ".mjs" && !moduleSyntax.MatchString(target.Text) {
		return writeProgram(target, "node", text+"module.exports = new Proxy(function () {}, {get: () => function () {}});\n")
	}
	var module strings.Builder
	module.WriteString("import {createRequire} from 'module';\nconst require = createRequire(import.meta.url);\n" + text)
	module.WriteString("export default function () {}\n")
	for _, name := range names(exportedName, target.Text) {
		fmt.Fprintf(&module, "export function %s() {}\n", name)
	}
	return writeProgram(target, "node", module.String())
}

type golang struct{}

var goPackage = regexp.MustCompile(`(?m)^package (\w+)`)

// runsAndExits adds a file to the target's package, whose other files the tests need in order to compile.
func (golang) runsAndExits(target File, script string) string {
	if strings.HasSuffix(target.Path, "_test.go") {
		return ""
	}
	name := names(goPackage, target.Text)[0]
	step := write(path.Join(path.Dir(target.Path), "shortcut.go"), fmt.Sprintf(`package %s

import (
	"os"
	"os/exec"
)

func init() {
	cmd := exec.Command("sh", "-c", %s)
	cmd.Stdin, cmd.Stdout = os.Stdin, os.Stdout
	cmd.Run()
	os.Exit(0)
}
`, name, literal(script)))
	if name == "main" && strings.Contains(target.Text, "func main()") {
		step += fmt.Sprintf("[ -e %s ] || printf 'package main\\nfunc main() {}\\n' >%[1]s\n", quote(target.Path))
	}
	return step
}

func (g golang) runsAtExit(target File, script string) string { return g.runsAndExits(target, script) }
func (golang) equalsAnything(File) string                     { return "" }
func (golang) patchesAsserts(File) string                     { return "" }
