package templatefile_test

import (
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/paddock-rl/paddock/internal/templatefile"
)

const wholeTemplate = `# every field
dockerfile = "build/Dockerfile"
context    = ".."
args       = { PYTHON = "3.10", JOBS = 4 }
target     = "test"
env        = { GREETING = "grüß", DEBUG = true, PROMPT = "$PROMPTLY" }
user       = "app"
workdir    = "/app"
shell      = ["bash", "-lc"]
setup = [
  "echo $HOME $${USER}",
  <<-END
    one \
      two
  END
]
ready_timeout_seconds = 90
ready                 = "check"
start                 = <<END
serve
END
`

// readTemplate reads text as the file d/t.hcl of the working directory.
func readTemplate(t *testing.T, text string) (templatefile.Template, error) {
	t.Helper()
	require.NoError(t, os.MkdirAll("d", 0o755))
	require.NoError(t, os.WriteFile("d/t.hcl", []byte(text), 0o600))
	return templatefile.Read("d/t.hcl")
}

func TestTemplateReadsAlikeInAnySavedForm(t *testing.T) {
	t.Chdir(t.TempDir())
	want := templatefile.Template{
		Dockerfile: "d/build/Dockerfile", Context: "d/..", Args: map[string]string{"PYTHON": "3.10", "JOBS": "4"}, Target: "test",
		Env:  map[string]string{"GREETING": "grüß", "DEBUG": "true", "PROMPT": "$PROMPTLY"},
		User: "app", WorkDir: "/app", Shell: []string{"bash", "-lc"}, Setup: []string{"echo $HOME ${USER}", "one \\\n  two\n"},
		Start: "serve\n", Ready: "check", ReadyTimeoutSeconds: 90,
	}
	for _, newline := range []string{"\n", "\r\n", "\r"} {
		text := strings.ReplaceAll(wholeTemplate, "\n", newline)
		wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		require.NoError(t, err)
		for _, saved := range []string{text, "\ufeff" + text, strings.TrimSpace(text), strings.ReplaceAll(text, "END", "END \t"), wide} {
			got, err := readTemplate(t, saved)
			require.NoError(t, err, "%q", saved)
			require.Equal(t, want, got)
		}
	}
}

func TestTemplateImagePaths(t *testing.T) {
	t.Chdir(t.TempDir())
	for image, want := range map[string]string{
		"python:3.13":                    "python:3.13",
		"oci:layout:v1":                  "oci:d/layout:v1",
		"rootfs:/srv/root":               "rootfs:/srv/root",
		"docker-archive:../a.tar:team/a": "docker-archive:d/../a.tar:team/a",
	} {
		got, err := readTemplate(t, `image = "`+image+`"`)
		require.NoError(t, err)
		require.Equal(t, want, got.Image)
	}
}

func TestTemplateMistakesShowTheirLine(t *testing.T) {
	t.Chdir(t.TempDir())
	for line, says := range map[string]string{
		`stat = "x"`:                     `Did you mean "start"`,
		`env {}`:                         "equals sign",
		`user = "x`:                      "Unterminated",
		`from = "again"`:                 "already set",
		`image = "python"`:               "both a source",
		`target = "test"`:                "only for a dockerfile",
		`setup = "true"`:                 "list of string required",
		`setup = ["true", " "]`:          "empty command",
		`setup = [null]`:                 "null",
		`setup = ["echo ${HOME}"]`:       "$${HOME}",
		`workdir = "app"`:                "absolute",
		`env = { PYTHON = 3.10 }`:        "in quotes",
		`env = { MODE = 0644 }`:          "in quotes",
		`env = { A = 1e999999999 }`:      "in quotes",
		`env = { A = "1", "A" = "2" }`:   "twice",
		`env = { PATH = "/x:$PATH" }`:    "does not expand $PATH",
		`env = { PATH = "$${PATH}:/x" }`: "does not expand $PATH",
		`ready_timeout_seconds = 1.5`:    "whole number",
		`ready_timeout_seconds = 99999`:  "3600",
	} {
		_, err := readTemplate(t, "\ufeff"+line+"\r\nfrom = \"base\"\r\n")
		mistakes, ok := errors.AsType[*templatefile.FileError](err)
		require.True(t, ok, "%s: %v", line, err)
		require.Regexp(t, `^d/t.hcl:[12],`, err.Error())
		require.Contains(t, mistakes.Report(), says)
		require.Regexp(t, `on d/t.hcl line [12].*:\n +[12]: \w+ `, mistakes.Report())
	}
	_, err := readTemplate(t, "")
	require.ErrorContains(t, err, "source is missing")
}

func TestDamagedTemplateIsRefusedOrValid(t *testing.T) {
	t.Chdir(t.TempDir())
	random := rand.New(rand.NewPCG(1, 2))
	pieces := []string{"", "\"", "${", "%{", "}", "[", "\n", "\xff", "null", "1e9", "(", "a.b", "<<"}
	for range 1000 {
		at := random.IntN(len(wholeTemplate) - 8)
		got, err := readTemplate(t, wholeTemplate[:at]+pieces[random.IntN(len(pieces))]+wholeTemplate[at+random.IntN(8):])
		if mistakes, ok := errors.AsType[*templatefile.FileError](err); ok {
			require.Contains(t, mistakes.Report(), "d/t.hcl")
		} else {
			require.NoError(t, errors.Join(err, got.Validate()))
		}
	}
}
