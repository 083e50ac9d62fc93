package harbor_test

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

func TestHowStepsRewardsCombine(t *testing.T) {
	text, err := os.ReadFile("testdata/steps.json")
	require.NoError(t, err)
	var vectors []struct {
		Name     string
		TaskTOML string `json:"task_toml"`
		// Grades has what each step's verifier would give, and Ran counts those that get to run.
		Grades []api.Grade
		Ran    int
		Want   api.Grade
	}
	require.NoError(t, json.Unmarshal(text, &vectors))
	for _, v := range vectors {
		task := read(t, files{"task.toml": v.TaskTOML, "steps/s0/a": "", "steps/s1/a": "", "steps/s2/a": ""})
		ran := 1
		for ran < len(v.Grades) && task.Steps[ran-1].Passes(v.Grades[ran-1]) {
			ran++
		}
		got := task.Combine(v.Grades[:ran])
		require.Equal(t, []any{v.Ran, v.Want.Status, v.Want.Reward, v.Want.Rewards}, []any{ran, got.Status, got.Reward, got.Rewards}, v.Name)
	}
}

// entries describes a tar: each name, with its content or its link.
func entries(t *testing.T, r io.Reader) (described []string) {
	for archive := tar.NewReader(r); ; {
		header, err := archive.Next()
		if err != nil {
			require.ErrorIs(t, err, io.EOF)
			return described
		}
		content, err := io.ReadAll(archive)
		require.NoError(t, err)
		described = append(described, strings.TrimSpace(fmt.Sprintf("%s %o %s%s", header.Name, header.Mode, content, header.Linkname)))
	}
}

func TestAStepInheritsFromItsTask(t *testing.T) {
	changes := files{
		"task.toml": `agent = {user = "a", timeout_sec = 5, network_mode = "no-network"}
			verifier = {user = "v", timeout_sec = 7, env = {A = "task", B = "task"}}
			[[steps]]
			name = "one"
			[[steps]]
			name = "two"
			agent = {user = "b", network_mode = "public"}
			verifier = {timeout_sec = 9, env.B = "step"}`,
		"tests/lib/a": "shared", "tests/lib/b": "shared", "tests/c/d": "shared", "steps/one/instruction.md": "",
		"steps/two/tests/lib/b": "own", "steps/two/tests/c": "own", "steps/two/workdir/setup.sh": "true", "steps/two/workdir/blob": "\x00",
	}
	task := read(t, changes)
	one, two := task.Steps[0], task.Steps[1]
	require.Equal(t, harbor.Phase{User: "a", Timeout: 5 * time.Second}, one.Agent)
	require.Equal(t, harbor.Phase{User: "b", Timeout: 5 * time.Second, Network: harbor.Network{Public: true}}, two.Agent)
	require.Equal(t, []any{10 * time.Minute, 9 * time.Second, "v"}, []any{one.Verifier.Timeout, two.Verifier.Timeout, two.Verifier.User})
	require.Equal(t, map[string]string{"A": "task", "B": "step"}, two.Verifier.Env)
	require.Equal(t, []bool{false, true}, []bool{one.HasSetup, two.HasSetup})

	tests, err := two.Tests.Open()
	require.NoError(t, err)
	defer tests.Close()
	require.Equal(t, []string{"c 644 own", "lib/ 755", "lib/b 644 own", "lib/a 644 shared", "test.sh 755 true"}, entries(t, tests))
	texts, err := two.Workdir.Texts()
	require.NoError(t, err)
	require.Equal(t, map[string]string{"setup.sh": "true"}, texts)

	changes["steps/two/tests/c"] = "changed"
	require.NotEqual(t, task.Digest, read(t, changes).Digest)
}

func TestWhereASeparateVerifierComesFrom(t *testing.T) {
	const mode = "verifier.environment_mode = 'separate'\n"
	plain := read(t, files{"task.toml": mode + "environment = {workdir = '/w', allow_internet = false}"})
	step := plain.Steps[0]
	require.Equal(t, []any{plain.TemplateName(), "/w", false}, []any{step.Separate.TemplateName(), step.Separate.WorkDir, step.Verifier.Network.Public})
	require.NotNil(t, step.Tests)

	for _, changes := range []files{
		{"task.toml": mode, "tests/Dockerfile": "FROM base\nCOPY . /tests\n"},
		{"task.toml": "verifier.environment.docker_image = 'judge'", "tests": absent},
		{"task.toml": mode + "[[steps]]\nname = 'a'", "steps/a/tests/Dockerfile": "FROM judge\n"},
	} {
		task := read(t, changes)
		require.NotEqual(t, task.TemplateName(), task.Steps[0].Separate.TemplateName())
		require.Nil(t, task.Steps[0].Tests)
		require.Nil(t, task.Steps[0].Separate.Files)
	}

	mixed := read(t, files{"steps/a/x": "", "steps/b/x": "", "task.toml": `environment = {cpus = 2, allow_internet = false}
		verifier.environment.memory_mb = 64
		steps = [{name = "a", verifier.environment_mode = "shared"}, {name = "b"}]`})
	require.Nil(t, mixed.Steps[0].Separate)
	require.Equal(t, []bool{false, true}, []bool{mixed.Steps[0].Verifier.Network.Public, mixed.Steps[1].Verifier.Network.Public})
	require.Equal(t, harbor.Resources{CPUs: 2, MemoryMB: 64}, mixed.Needs)
}

func readArtifact(t *testing.T, config string) harbor.Artifact {
	artifacts := read(t, files{"task.toml": "artifacts = [" + config + ", '/out/nested']\n[verifier.environment]"}).Steps[0].Artifacts
	require.Len(t, artifacts, 2)
	require.Equal(t, harbor.ArtifactsDir, artifacts[0].Path)
	return artifacts[1]
}

func copyArtifact(t *testing.T, a harbor.Artifact, headers ...tar.Header) (string, *bytes.Buffer) {
	var guest, safe bytes.Buffer
	w := tar.NewWriter(&guest)
	for _, header := range headers {
		require.NoError(t, w.WriteHeader(&header))
	}
	require.NoError(t, w.Close())
	dir, err := a.Copy(&safe, &guest)
	require.NoError(t, err)
	return dir, &safe
}

func TestAnArtifactIsCleaned(t *testing.T) {
	a := readArtifact(t, "{source = '/out/', exclude = ['*.log', 'cach[e]', './top']}")
	link := func(kind byte, name, target string) tar.Header {
		return tar.Header{Typeflag: kind, Name: name, Linkname: target}
	}
	dir, safe := copyArtifact(t, a,
		tar.Header{Name: "./"}, tar.Header{Name: "run", Mode: 0o4700}, tar.Header{Name: "d/"}, tar.Header{Name: "d/top"},
		tar.Header{Name: "top"}, tar.Header{Name: "d/a.log"}, tar.Header{Name: "d/cache/"}, tar.Header{Name: "d/cache/a"},
		tar.Header{Name: "../a"}, tar.Header{Name: "/a"}, tar.Header{Name: "pipe", Typeflag: tar.TypeFifo},
		link(tar.TypeSymlink, "d/up", "../run"), link(tar.TypeLink, "same", "run"), link(tar.TypeLink, "other", "/etc/passwd"),
		link(tar.TypeSymlink, "answer", "/tests/expected"), link(tar.TypeSymlink, "out", "../tests"),
	)
	require.Equal(t, "/out", dir)
	require.Equal(t, []string{"./ 777", "run 755", "d 755", "d/top 644", "d/up 755 ../run", "same 755 run"}, entries(t, safe))

	dir, safe = copyArtifact(t, a, tar.Header{Name: "etc"}, tar.Header{Name: "second"})
	require.Equal(t, []any{"/", []string{"out 644"}}, []any{dir, entries(t, safe)})
	_, safe = copyArtifact(t, a, link(tar.TypeSymlink, "out", "/tests"))
	require.Empty(t, entries(t, safe))

	var huge bytes.Buffer
	require.NoError(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "out", Size: 1 << 40}))
	_, err := a.Copy(io.Discard, &huge)
	require.ErrorIs(t, err, harbor.ErrArtifactTooLarge)
}

func TestNoLinkOfAnArtifactLeadsOut(t *testing.T) {
	a, random := readArtifact(t, "'/out'"), rand.New(rand.NewPCG(8, 9))
	randomPath := func(parts ...string) string {
		picked := make([]string, 1+random.IntN(3))
		for i := range picked {
			picked[i] = parts[random.IntN(len(parts))]
		}
		return strings.Join(picked, "/")
	}
	base, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	for trial := range 100 {
		headers := []tar.Header{{Name: "./"}}
		for range 12 {
			name := randomPath("a", "b")
			choices := []tar.Header{{Name: name + "/"}, {Typeflag: tar.TypeSymlink, Name: name, Linkname: randomPath("a", "b", ".", "..")}}
			headers = append(headers, choices[random.IntN(2)])
		}
		_, safe := copyArtifact(t, a, headers...)
		root := path.Join(base, fmt.Sprint(trial))
		var links []string
		for _, entry := range entries(t, safe) {
			fields := strings.Fields(entry)
			name := path.Join(root, fields[0])
			if len(fields) == 2 {
				require.NoError(t, os.Mkdir(name, 0o755))
				continue
			}
			require.NoError(t, os.Symlink(fields[2], name))
			links = append(links, name)
		}
		for _, link := range links {
			if target, err := filepath.EvalSymlinks(link); err == nil {
				require.True(t, strings.HasPrefix(target+"/", root+"/"), "%s leads to %s", link, target)
			}
		}
	}
}
