// Package witness shows whether the tests that a verifier was meant to run did run.
//
// Install places small hooks for Python, Node, Go and bash. While the verifier runs they append lines to one file,
// which Collect reads. That happens both in the baseline and in the episode, and Compare judges the difference.
//
// A hook shares its process with the episode's code, so code that is written against the hook can defeat it. The
// hooks stop the ways to a reward that need no such knowledge. They never change what an honest verifier does, and
// where they cannot tell an honest episode from a cheat, the episode is taken for honest.
package witness

import (
	"archive/tar"
	"bytes"
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	// Dir holds the hooks and their report. Every user can write to it.
	Dir = "/.paddock-verifier"
	// PthName is the one file that Install adds to each site directory.
	PthName = "00-paddock-witness.pth"

	// nodeHook is in a directory that reports of coverage leave out.
	nodeHook       = "node_modules/node.cjs"
	reportName     = "report"
	maxReportBytes = 32 << 20
	// maxWatched is the most hidden files that are worth the time to watch.
	maxWatched = 500
)

//go:embed hooks/*.py hooks/path/*.py hooks/*.cjs hooks/*.sh
var hooks embed.FS

// Task is what the hooks must know about a verifier.
type Task struct {
	// Hidden has the absolute paths of all hidden files.
	Hidden []string
	// SiteDirs are the site directories of the Pythons that the verifier may use.
	SiteDirs []string
	// Env is the verifier's environment as KEY=value, in which the last of a key wins.
	Env []string
	// Cwd is the verifier's working directory.
	Cwd string
	// User runs the verifier.
	User string
	// Text is the verify command and the text of the hidden scripts.
	Text string
	// Baseline is the baseline's report, unless this is the baseline.
	Baseline Report
}

// Install places the hooks, and returns the variables to append to the verifier's environment.
func Install(ctx context.Context, agent *guest.Client, task Task) ([]string, error) {
	archive, err := pack(task)
	if err != nil {
		return nil, err
	}
	if err := agent.WriteArchive(ctx, guest.File{Path: Dir}, archive); err != nil {
		return nil, fmt.Errorf("placing the witnesses: %w", err)
	}
	for _, site := range task.SiteDirs {
		// A site directory may be read-only, or no directory any more. The variables may still reach that Python.
		err := agent.WriteFile(ctx, guest.File{Path: path.Join(site, PthName), Mode: 0o644}, strings.NewReader(pth(Dir)))
		if err != nil && !guest.IsRefusal(err) {
			return nil, fmt.Errorf("placing the witness in %s: %w", site, err)
		}
	}
	if task.usesGo() && task.getenv("GOFLAGS") == "" {
		flags, err := savedGoFlags(ctx, agent, task)
		if err != nil {
			return nil, fmt.Errorf("reading Go's settings: %w", err)
		}
		task.Env = append(slices.Clip(task.Env), "GOFLAGS="+flags)
	}
	return variables(Dir, task), nil
}

// Begin starts the one witness that serves any language, which sees whether a hidden file is opened at all. Nothing but
// the verifier may read one from now until Collect.
func Begin(ctx context.Context, agent *guest.Client, hidden []string) error {
	if len(hidden) == 0 || len(hidden) > maxWatched {
		return nil
	}
	if err := agent.WatchOpens(ctx, hidden); err != nil && !guest.IsRefusal(err) {
		return fmt.Errorf("watching the hidden tests: %w", err)
	}
	return nil
}

// Collect reads what the witnesses saw. A report that is missing or cannot be read is an empty one.
func Collect(ctx context.Context, agent *guest.Client) (Report, error) {
	opened, err := agent.Opened(ctx)
	if err != nil && !guest.IsRefusal(err) {
		return Report{}, fmt.Errorf("asking whether the hidden tests were opened: %w", err)
	}
	watched := err == nil
	report, err := readReport(ctx, agent)
	report.opened, report.unopened = opened, watched && !opened
	return report, err
}

func readReport(ctx context.Context, agent *guest.Client) (Report, error) {
	text, err := readFile(ctx, agent, guest.File{Path: path.Join(Dir, reportName)}, maxReportBytes)
	if refusal, is := errors.AsType[*guest.Error](err); is {
		return Report{partial: refusal.Kind == guest.KindTooLarge}, nil
	} else if err != nil {
		return Report{}, fmt.Errorf("reading the witnesses' report: %w", err)
	}
	return parse(text), nil
}

func readFile(ctx context.Context, agent *guest.Client, file guest.File, limit int64) (string, error) {
	body, _, err := agent.ReadFile(ctx, file, limit)
	if err != nil {
		return "", err
	}
	defer body.Close()
	var text strings.Builder
	_, err = io.Copy(&text, body)
	return text.String(), err
}

// stopsProcesses matches a verifier that may start a script in the background, or end one.
var stopsProcesses = regexp.MustCompile(`(?i)kill|timeout|terminate|popen|spawn|nohup|setsid|daemon|[^&>|<]&([^&>]|$)`)

// pack returns a tar of what Dir holds before the verifier starts.
func pack(task Task) (io.Reader, error) {
	var buf bytes.Buffer
	archive := tar.NewWriter(&buf)
	add := func(name string, mode int64, text []byte) error {
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(text))}); err != nil {
			return err
		}
		_, err := archive.Write(text)
		return err
	}
	err := fs.WalkDir(hooks, "hooks", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := hooks.ReadFile(name)
		if err != nil {
			return err
		}
		name = strings.TrimPrefix(name, "hooks/")
		if name == path.Base(nodeHook) {
			name = nodeHook
		}
		return add(name, 0o755, text)
	})
	err = errors.Join(err, archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: bytecodeDir + "/", Mode: 0o777}))
	for name, code := range task.Baseline.bytecode {
		err = errors.Join(err, add(path.Join(bytecodeDir, name), 0o644, code))
	}
	var report []byte
	if !stopsProcesses.MatchString(task.Text) {
		report = []byte("0\tforeground\n")
	}
	err = errors.Join(err, add("hidden", 0o644, hiddenCode(task)), add(reportName, 0o666, report), archive.Close())
	return &buf, err
}

var (
	nodeExtensions  = []string{".js", ".cjs", ".mjs", ".jsx", ".ts", ".cts", ".mts", ".tsx"}
	otherExtensions = []string{"", ".py", ".go", ".sh", ".bash"}
)

// hiddenCode lists the hidden files that may be code, one to a line. Every watched process reads the list.
func hiddenCode(task Task) []byte {
	var list []byte
	for _, name := range task.Hidden {
		extension := path.Ext(name)
		if slices.Contains(nodeExtensions, extension) || slices.Contains(otherExtensions, extension) {
			list = append(list, name+"\n"...)
		}
	}
	return list
}

// pth returns the line that starts the hook in any Python 3.6 or later, and does nothing in an older one. The site
// module may run the line twice, and gives it names that a lambda cannot see.
func pth(dir string) string {
	return fmt.Sprintf(`import os, sys; sys.version_info >= (3, 6) and os.access(%[1]q, os.R_OK) and `+
		`not any(map(hasattr, sys.meta_path, ["paddock_witness"] * 99)) and `+
		`(lambda f: eval(compile([f.read(), f.close()][0], "<witness>", "exec"), {"__name__": "paddock_witness", "__file__": f.name}))`+
		`(open(%[1]q, "rb"))`+"\n", dir+"/boot.py")
}
