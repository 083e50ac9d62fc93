// Package steps turns the steps of an E2B template into a Dockerfile and its context.
package steps

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// DefaultUser is the account that E2B gives every image.
const DefaultUser = "user"

const (
	// The profile script that prepare.sh leaves reads this.
	keepPath = "ARG E2B_BUILD_PATH=$PATH"
	// A Dockerfile has no way to write a line break in a word, except through an argument.
	lineFeed, carriageReturn = "E2B_LF", "E2B_CR"
)

var (
	//go:embed account.sh
	accountScript string
	//go:embed prepare.sh
	prepareScript string

	basePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/:@-]{0,511}$`)
	userPattern = regexp.MustCompile(`^\w[\w.-]{0,63}(:\w[\w.-]{0,63})?$`)
	namePattern = regexp.MustCompile(`^[A-Za-z_][\w.-]*$`)
	modePattern = regexp.MustCompile(`^0?[0-7]{1,4}$`)
	homePattern = regexp.MustCompile(`\$HOME\b|\$\{HOME\}`)
)

// Step is one step, as E2B's SDKs send it.
type Step struct {
	Type      string   `json:"type"`
	Args      []string `json:"args"`
	Force     bool     `json:"force"`
	FilesHash string   `json:"filesHash"`
}

// Base is what the steps start from.
type Base struct {
	// Ref is an image, or a template's name@digest.
	Ref string
	// User runs the first step. WorkDir, if set, replaces Ref's own.
	User, WorkDir string
}

// Plan is a Dockerfile that does what some steps say.
type Plan struct {
	// Dockerfile lacks its Context, which WriteContext makes.
	Dockerfile api.Dockerfile
	// Lines has an entry for each line, and each line is one instruction.
	Lines []Line
}

// Line says where an instruction comes from.
type Line struct {
	// Step is E2B's name for the step: "base", or its number from 1.
	Step string
	// Heading describes the step. Only a step's first line has one.
	Heading string
}

type writer struct {
	Plan
	text strings.Builder
	next Line
	user string
}

// Translate returns an *api.Error that names the step if one is malformed.
func Translate(base Base, steps []Step) (Plan, error) {
	if !basePattern.MatchString(base.Ref) {
		return Plan{}, api.Errorf(api.CodeInvalid, "%.80q is neither an image's reference nor a template's name", base.Ref)
	}
	if !userPattern.MatchString(base.User) {
		return Plan{}, api.Errorf(api.CodeInvalid, "the user %.80q of %s is not a plain name or number", base.User, base.Ref)
	}
	w := &writer{next: Line{"base", "FROM " + base.Ref}, user: base.User}
	w.add("FROM " + base.Ref)
	w.runAs("root", "/bin/sh", "-c", accountScript+prepareScript, "prepare", DefaultUser)
	w.add(keepPath)
	if base.WorkDir != "" {
		w.add("WORKDIR " + w.word(base.WorkDir))
	}
	for i, step := range steps {
		heading := fmt.Sprintf("[%d/%d] %s %s", i+1, len(steps), step.Type, strings.Join(step.Args, " "))
		w.next = Line{strconv.Itoa(i + 1), fmt.Sprintf("%.300s", strings.Join(strings.Fields(heading), " "))}
		if err := w.step(i, step); err != nil {
			return Plan{}, api.Errorf(api.CodeInvalid, "step %d (%.20s): %v", i+1, step.Type, err)
		}
	}
	w.Dockerfile.Text = w.text.String()
	return w.Plan, nil
}

func (w *writer) step(index int, step Step) error {
	if strings.Contains(strings.Join(step.Args, ""), "\x00") {
		return fmt.Errorf("it holds a NUL byte")
	}
	first := step.arg(0)
	if strings.TrimSpace(first) == "" {
		return fmt.Errorf("its first argument is missing")
	}
	switch strings.ToUpper(step.Type) {
	case "RUN":
		user := cmp.Or(step.arg(1), w.user)
		if err := checkUser(user); err != nil {
			return err
		}
		w.runAs(user, "/bin/bash", "-l", "-c", first)
	case "COPY":
		return w.copy(index, step)
	case "ENV":
		return w.env(step.Args)
	case "WORKDIR":
		w.add("WORKDIR " + w.word(first))
	case "USER":
		return w.setUser(first)
	default:
		return fmt.Errorf("the type is not supported; use RUN, COPY, ENV, WORKDIR or USER")
	}
	return nil
}

func (s Step) arg(i int) string {
	if i < len(s.Args) {
		return s.Args[i]
	}
	return ""
}

func (w *writer) copy(index int, step Step) error {
	dest, owner, mode := step.arg(1), cmp.Or(step.arg(2), w.user), step.arg(3)
	if dest == "" || step.FilesHash == "" {
		return fmt.Errorf("it needs a destination and a filesHash")
	}
	if err := checkUser(owner); err != nil {
		return err
	}
	flags := "--chown=" + owner
	if mode != "" {
		if !modePattern.MatchString(mode) {
			return fmt.Errorf("the mode %.20q is not octal", mode)
		}
		flags += " --chmod=" + mode
	}
	w.add("COPY " + flags + " " + list(sourceDir(index)+"/*", w.word(dest)))
	return nil
}

func (w *writer) env(args []string) error {
	if len(args)%2 != 0 {
		return fmt.Errorf("each name needs a value")
	}
	line := []string{"ENV"}
	for i := 0; i < len(args); i += 2 {
		if !namePattern.MatchString(args[i]) {
			return fmt.Errorf("%.80q cannot be the name of a variable", args[i])
		}
		line = append(line, args[i]+"="+w.word(args[i+1]))
	}
	w.add(strings.Join(line, " "))
	w.add(keepPath)
	return nil
}

func (w *writer) setUser(user string) error {
	if err := checkUser(user); err != nil {
		return err
	}
	w.user = user
	name, _, _ := strings.Cut(user, ":")
	if _, err := strconv.Atoi(name); err == nil || name == "root" || name == DefaultUser {
		w.add("USER " + user)
	} else {
		w.runAs("root", "/bin/sh", "-c", accountScript, "account", name)
	}
	return nil
}

func checkUser(user string) error {
	if !userPattern.MatchString(user) {
		return fmt.Errorf("the user %.80q is not of the form NAME or NAME:GROUP", user)
	}
	return nil
}

// runAs runs a program, and goes back to the present user.
func (w *writer) runAs(user string, argv ...string) {
	w.add("USER " + user)
	w.add("RUN " + list(argv...))
	w.add("USER " + w.user)
}

func (w *writer) add(instruction string) {
	w.text.WriteString(instruction + "\n")
	w.Lines = append(w.Lines, w.next)
	w.next.Heading = ""
}

// word quotes text so that only its variables are expanded. E2B does that in a shell, which knows HOME.
func (w *writer) word(text string) string {
	home := "/root"
	if name, _, _ := strings.Cut(w.user, ":"); name != "root" && name != "0" {
		home = "/home/" + name
	}
	if strings.ContainsAny(text, "\n\r") && w.Dockerfile.Args == nil {
		w.Dockerfile.Args = map[string]string{lineFeed: "\n", carriageReturn: "\r"}
		w.add("ARG " + lineFeed + " " + carriageReturn)
	}
	text = homePattern.ReplaceAllLiteralString(text, "${HOME:-"+home+"}")
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `""${`+lineFeed+"}", "\r", `""${`+carriageReturn+"}")
	return `"` + escape.Replace(text) + `"`
}

// list writes the JSON form of an instruction's arguments.
func list(words ...string) string {
	text, _ := json.Marshal(words) // Strings cannot fail.
	return string(text)
}
