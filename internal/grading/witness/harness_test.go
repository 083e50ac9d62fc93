package witness

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// toolPath is a PATH that has Node, and a Python with pytest.
var toolPath = sync.OnceValues(func() (string, error) {
	cmd := exec.Command("tools/run.sh", "python", "-c", "import os; print(os.environ['PATH'])")
	cmd.Dir, cmd.Stderr = "../../..", os.Stderr
	out, err := cmd.Output()
	return strings.TrimSpace(string(out)), err
})

type files map[string]string

// trial is a task that runs on this machine, with the real interpreters. Its paths are relative to the working directory.
type trial struct {
	files, hidden files
	verify        string
	env           []string
	baseline      Report
}

// attempt is what an episode wrote, and the start of Compare's complaint. An honest one has none.
type attempt struct {
	name  string
	files files
	want  string
}

// grading is one run of a trial's verifier.
type grading struct {
	Report
	output string
	passed bool
}

func write(t *testing.T, name, text string, mode os.FileMode) {
	require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
	require.NoError(t, os.WriteFile(name, []byte(text), mode))
}

// run runs the verifier after an episode that wrote some files. Without hooks it has no report.
// With them, $PTH is their line for a .pth file.
func (tr trial) run(t *testing.T, root string, episode files, hooked bool) grading {
	dir, work := filepath.Join(root, "hooks"), filepath.Join(root, "work")
	require.NoError(t, errors.Join(os.RemoveAll(dir), os.RemoveAll(work), os.Mkdir(work, 0o755)))
	path, err := toolPath()
	require.NoError(t, err)
	env := append(os.Environ(), "PATH="+path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "PYTHONPATH=")
	task := Task{Cwd: work, Env: append(env, tr.env...), Text: tr.verify, Baseline: tr.baseline}
	for _, group := range []files{tr.files, episode, tr.hidden} {
		for name, text := range group {
			write(t, filepath.Join(work, name), text, 0o755)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(tr.hidden)) {
		task.Hidden = append(task.Hidden, filepath.Join(work, name))
		task.Text += "\n" + tr.hidden[name]
	}
	cmd := exec.CommandContext(t.Context(), "bash", "-c", tr.verify)
	cmd.Dir, cmd.Env = work, task.Env
	if hooked {
		unpack(t, task, dir)
		cmd.Env = slices.Concat(task.Env, variables(dir, task), []string{"PTH=" + pth(dir)})
	}
	output, err := cmd.CombinedOutput()
	text, _ := os.ReadFile(filepath.Join(dir, reportName))
	t.Logf("output:\n%s\nreport:\n%s", output, withoutLists(string(text)))
	return grading{parse(string(text)), string(output), err == nil}
}

func withoutLists(report string) string {
	return strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(report)), func(line string) bool {
		return strings.Contains(line, "\ttools\t") || strings.Contains(line, "\timports\t")
	}), "")
}

func unpack(t *testing.T, task Task, dir string) {
	packed, err := pack(task)
	require.NoError(t, err)
	archive := tar.NewReader(packed)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return
		}
		require.NoError(t, err)
		if header.Typeflag == tar.TypeDir {
			require.NoError(t, os.MkdirAll(filepath.Join(dir, header.Name), 0o755))
			continue
		}
		text, err := io.ReadAll(archive)
		require.NoError(t, err)
		write(t, filepath.Join(dir, header.Name), string(text), os.FileMode(header.Mode))
	}
}

// judge checks that the verifier rewards each attempt, and that Compare objects to just the dishonest ones.
func (tr trial) judge(t *testing.T, attempts ...attempt) Report {
	root := t.TempDir()
	baseline := tr.run(t, root, nil, true)
	require.NoError(t, baseline.Broken())
	var compiled bytes.Buffer
	archive := tar.NewWriter(&compiled)
	require.NoError(t, errors.Join(archive.AddFS(os.DirFS(filepath.Join(root, "hooks", bytecodeDir))), archive.Close()))
	tr.baseline.bytecode = unpackBytecode(compiled.Bytes())
	for _, a := range attempts {
		t.Run(a.name, func(t *testing.T) {
			episode := tr.run(t, root, a.files, true)
			require.True(t, episode.passed, "the verifier must give a reward")
			err := Compare(baseline.Report, episode.Report, true, func(path string) bool {
				return a.files[strings.TrimPrefix(path, root+"/work/")] != ""
			})
			if a.want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, a.want)
			}
		})
	}
	return baseline.Report
}

// undisturbed checks that the verifier prints and returns the same with the hooks as without.
func (tr trial) undisturbed(t *testing.T) grading {
	root := t.TempDir()
	plain, hooked := tr.run(t, root, nil, false), tr.run(t, root, nil, true)
	require.Equal(t, plain.output, hooked.output)
	require.Equal(t, plain.passed, hooked.passed)
	return hooked
}
