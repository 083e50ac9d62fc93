package harbor_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/paddock-rl/paddock/rollout/harbor"
)

type files map[string]string

// absent, as a file's text, leaves it out.
const absent = "<absent>"

func write(t require.TestingT, dir string, given files) {
	for name, text := range given {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if text == absent {
			require.NoError(t, os.RemoveAll(path))
		} else {
			require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		}
	}
}

// newTask writes a sound task, and then the changes.
func newTask(t *testing.T, changes files) string {
	dir := t.TempDir()
	write(t, dir, files{
		"task.toml": "", "environment/Dockerfile": "FROM base\n", "tests/test.sh": "true\n", "solution/solve.sh": "true\n",
	})
	write(t, dir, changes)
	return dir
}

func lookup(name string) (string, bool) { return "passed", name == "GIVEN" }

func read(t *testing.T, changes files) *harbor.Task {
	t.Helper()
	task, err := harbor.Read(newTask(t, changes), lookup)
	require.NoError(t, err)
	return task
}

const fullConfig = `schema_version = "1.4"
metadata = {author = "Zoë", tags = ["any"]}
[environment]
cpus = 1.5
memory_mb = 2_048
storage_mb = 10240
workdir = "/app"
network_mode = "no-network"
env = {A = "${GIVEN}", B = "${OTHER:-x}", C = "${OTHER:-}", D = "a ${GIVEN}"}
healthcheck = {command = "true", retries = 5, interval_sec = 0.5}
[agent]
user = 1000
timeout_sec = 1e6
network_mode = "allowlist"
allowed_hosts = ["pypi.org", "*.debian.org"]
[verifier]
user = "root"
env.KEY = "${GIVEN:-x}"
`

func TestConfig(t *testing.T) {
	task := read(t, files{"task.toml": fullConfig})
	require.Equal(t, harbor.Resources{CPUs: 2, MemoryMB: 2048, DiskMB: 10240}, task.Needs)
	require.Equal(t, "/app", task.WorkDir)
	require.Equal(t, map[string]string{"A": "passed", "B": "x", "C": "", "D": "a ${GIVEN}"}, task.Env)
	require.Equal(t, &harbor.Healthcheck{
		Command: "true", Retries: 5, Interval: time.Second / 2, Timeout: 30 * time.Second, StartInterval: 5 * time.Second,
	}, task.Healthcheck)
	require.Zero(t, task.Network)
	require.Equal(t, harbor.Phase{User: "1000", Timeout: 24 * time.Hour, Network: harbor.Network{Hosts: []string{"pypi.org", "*.debian.org"}}}, task.Agent)
	require.Equal(t, harbor.Phase{User: "root", Timeout: 10 * time.Minute, Env: map[string]string{"KEY": "passed"}}, task.Verifier)
}

func TestConfigAsWindowsSavesIt(t *testing.T) {
	want, crlf := read(t, files{"task.toml": fullConfig}), strings.ReplaceAll(fullConfig, "\n", "\r\n")
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	require.NoError(t, err)
	for _, saved := range []string{crlf, "\ufeff" + fullConfig, wide} {
		got := read(t, files{"task.toml": saved})
		require.Equal(t, []any{want.Digest, want.Needs, want.Agent}, []any{got.Digest, got.Needs, got.Agent})
	}
}

func TestOlderSpellings(t *testing.T) {
	task := read(t, files{"task.toml": "version = '1.0'\n[environment]\ncpus = '2'\nmemory = '1.5g'\nstorage = '512M'\nallow_internet = false"})
	require.Equal(t, harbor.Resources{CPUs: 2, MemoryMB: 1536, DiskMB: 512}, task.Needs)
	require.Zero(t, task.Verifier.Network)

	for _, config := range []string{"", "environment.allow_internet = true", "environment = {allow_internet = false, network_mode = 'public'}"} {
		require.True(t, read(t, files{"task.toml": config}).Verifier.Network.Public, config)
	}
}

func TestMistakesAndRefusalsNameTheirCause(t *testing.T) {
	const allowlist = "[agent]\nnetwork_mode = 'allowlist'\nallowed_hosts = "
	for config, want := range map[string]string{
		"\n[environment":                                             "task.toml: line 2",
		"environment = 3":                                            "environment must be a table",
		"environment.cpus = -1":                                      "environment.cpus must be a number",
		"environment.cpus = nan":                                     "environment.cpus must be a number",
		"environment.memory_mb = '2G'":                               "environment.memory_mb must be a number",
		"environment.memory_mb = 2.048":                              "environment.memory_mb must be a whole number",
		"environment.memory = '2GB'":                                 "environment.memory must be a size",
		"environment = {memory = '2G', memory_mb = 2000}":            "environment.memory is 2048 MB, but memory_mb is 2000",
		"environment.allow_internet = 'maybe'":                       "environment.allow_internet must be true or false",
		"environment.docker_image = \"a\\nRUN b\"":                   "environment.docker_image",
		"environment.env.PORT = 80":                                  "environment.env.PORT must be a string",
		"verifier.env.KEY = '${HOME}'":                               "verifier.env.KEY needs the variable HOME",
		"verifier.timeout_sec = 0":                                   "verifier.timeout_sec must be above 0",
		"environment.healthcheck.retries = 1":                        "environment.healthcheck.command is missing",
		"verifier.network_mode = 'none'":                             `verifier.network_mode must be "public"`,
		"environment.allowed_hosts = ['a.org']":                      `needs network_mode = "allowlist"`,
		allowlist + "'a.org'":                                        "agent.allowed_hosts must be a list",
		allowlist + "['192.0.2.0/24']":                               `has the address "192.0.2.0/24"`,
		allowlist + "['a.org:22']":                                   "not a name",
		allowlist + "['https://a.org']":                              "not a name",
		allowlist + "['*']":                                          "not a name",
		"environment.gpus = 1":                                       "GPU",
		"environment.tpu.type = 'v4'":                                "TPU",
		"environment.os = 'Windows'":                                 "only Linux",
		"[[steps]]\nname = 'a'":                                      "steps must be a directory",
		"[[steps]]\nname = '../tests'":                               "steps[0].name must be the name of a directory",
		"[[steps]]":                                                  "steps[0].name must be",
		"multi_step_reward_strategy = 'sum'":                         `must be "mean" or "final"`,
		"verifier.environment_mode = 'apart'":                        `must be "shared" or "separate"`,
		"verifier = {environment_mode = 'shared', environment = {}}": "verifier.environment does not go with",
		"verifier.environment.gpus = 1":                              "verifier.environment.gpus",
		"verifier.collect = [{command = 'a', service = 'db'}]":       "verifier.collect[0].service",
		"artifacts = ['/a/../b']\n[verifier.environment]":            "artifacts[0].source must be",
		"metadata.paddock.may_chnage = []":                           "metadata.paddock.may_chnage is unknown",
		"metadata.paddock.reward_range = [1, 0]":                     "reward_range must be",
		"metadata.paddock.reward_range = [0, inf]":                   "reward_range must be",
		"environment.docker_image = 'docker:27'":                     "Docker-in-Docker",
	} {
		_, err := harbor.Read(newTask(t, files{"task.toml": config}), lookup)
		require.ErrorContains(t, err, want, config)
	}
	for want, changes := range map[string]files{
		"Docker Compose":                {"environment/docker-compose.yaml": ""},
		"Terminal-Bench 1":              {"task.toml": absent, "task.yaml": ""},
		"task.toml: no such file":       {"task.toml": absent},
		"at most 1 MiB":                 {"task.toml": strings.Repeat("#", 1<<20+1)},
		"no environment/Dockerfile":     {"environment/Dockerfile": absent},
		"Dockerfile line 2":             {"environment/Dockerfile": "FROM base\nONBUILD RUN a\n"},
		"test.sh: no such file":         {"tests/test.sh": absent},
		"test.sh cannot run with its":   {"tests/test.sh": "#!/bin/bash\r\ntrue\r\n"},
		"without a byte order mark":     {"tests/test.sh": "\ufeff#!/bin/bash\n"},
		"left out by the .harborignore": {"tests/.harborignore": "*.sh"},
	} {
		_, err := harbor.Read(newTask(t, changes), lookup)
		require.ErrorContains(t, err, want)
	}
}

func TestDockerInDocker(t *testing.T) {
	for dockerfile, refused := range map[string]bool{
		"FROM docker": true,
		"from --platform=$BUILDPLATFORM docker.io/library/docker:27": true,
		"FROM team/ubuntu-dind:1":                                    true,
		"FROM base\nCMD [\"dockerd\"]":                               true,
		"FROM docker:27-cli":                                         false,
		"FROM docker.io/library/python":                              false,
		"FROM team/dindon":                                           false,
		"FROM docker:dind AS tools\nFROM base":                       false,
	} {
		_, err := harbor.Read(newTask(t, files{"environment/Dockerfile": dockerfile}), lookup)
		if refused {
			require.ErrorContains(t, err, "Docker-in-Docker", dockerfile)
		} else {
			require.NoError(t, err, dockerfile)
		}
	}
}

func TestOnlyTheOracleNeedsASolution(t *testing.T) {
	for want, changes := range map[string]files{
		"solve.sh: no such file":              {"solution": absent},
		"solution.env.KEY needs the variable": {"task.toml": "solution.env.KEY = '${HOME}'"},
	} {
		_, err := read(t, changes).Solutions()
		require.ErrorContains(t, err, want)
	}
}

func TestDigestAndTemplateFollowTheContent(t *testing.T) {
	first := read(t, nil)
	dir := newTask(t, files{"README.md": "another place, another time"})
	require.NoError(t, os.Chtimes(filepath.Join(dir, "environment/Dockerfile"), time.Time{}, time.Unix(1, 0)))
	require.NoError(t, os.Chmod(filepath.Join(dir, "environment/Dockerfile"), 0o664))
	moved, err := harbor.Read(dir, lookup)
	require.NoError(t, err)
	require.Equal(t, []string{first.Digest, first.TemplateName()}, []string{moved.Digest, moved.TemplateName()})

	for name, rebuilds := range map[string]bool{"task.toml": false, "tests/a": false, "solution/a": false, "environment/a": true} {
		changed := read(t, files{name: "# new"})
		require.NotEqual(t, first.Digest, changed.Digest, name)
		require.Equal(t, rebuilds, first.TemplateName() != changed.TemplateName(), name)
	}
	require.NotEqual(t,
		read(t, files{"task.toml": "environment.docker_image = 'a'"}).TemplateName(),
		read(t, files{"task.toml": "environment.docker_image = 'b'"}).TemplateName())
}

func TestFind(t *testing.T) {
	dir := t.TempDir()
	_, err := harbor.Find(dir)
	require.ErrorContains(t, err, "has no Harbor task")

	write(t, dir, files{
		"a/task.toml": "", "a/environment/task.toml": "", "cache/1234/b/task.toml": "", "forgot/instruction.md": "", "old/task.yaml": "",
		"instruction.md": "", "docs/README.md": "", ".git/c/task.toml": "", "__MACOSX/a/task.toml": "",
	})
	require.NoError(t, os.Symlink("a", filepath.Join(dir, "linked")))
	require.NoError(t, os.Symlink(".", filepath.Join(dir, "docs/loop")))
	require.NoError(t, os.Symlink("nowhere", filepath.Join(dir, "dangling")))
	found, err := harbor.Find(dir)
	require.NoError(t, err)
	require.Equal(t, []string{"a", "cache/1234/b", "forgot", "linked", "old"}, found)

	found, err = harbor.Find(filepath.Join(dir, "a"))
	require.NoError(t, err)
	require.Equal(t, []string{"."}, found)
}
