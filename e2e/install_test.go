package e2e_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

// offline is a machine with no network but loopback, and nothing of the checkout or of Go on its PATH.
type offline struct {
	dir string
	env []string
}

// newOffline gives it a cache with the base root and the named programs, as an operator would bring them.
func newOffline(t *testing.T, programs ...string) *offline {
	m := &offline{dir: t.TempDir()}
	entries, bin := filepath.Join(m.dir, "cache", "v1"), filepath.Join(m.dir, "bin")
	require.NoError(t, os.MkdirAll(entries, 0o755))
	require.NoError(t, os.Mkdir(bin, 0o755))
	base, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	require.NoError(t, os.Symlink(filepath.Dir(base), filepath.Join(entries, filepath.Base(filepath.Dir(base)))))
	m.env = []string{"HOME=" + m.dir, "PADDOCK_CACHE=" + filepath.Dir(entries), "PADDOCK_BASE_IMAGE=" + os.Getenv("PADDOCK_BASE_IMAGE")}
	for _, name := range programs {
		path, err := toolchain.FromEnv().Get(t.Context(), name)
		require.NoError(t, err)
		require.NoError(t, os.Symlink(path, filepath.Join(bin, name)))
	}
	m.env = append(m.env, "PATH="+bin+":/usr/sbin:/usr/bin:/sbin:/bin")
	return m
}

// sh runs a script that has to succeed, in a network namespace of its own and whatever others are named.
func (m *offline) sh(t *testing.T, namespaces uintptr, env []string, script string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute) // a cold compiler may take most of it
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", append([]string{"-ec", "ip link set lo up\n" + script, "sh"}, args...)...)
	cmd.Dir, cmd.Env = m.dir, env
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | namespaces, Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	out := finish(t, cmd)
	require.Zero(t, out.Code, "%s:\n%s%s", script, out.Stdout, out.Stderr)
	return out.Stdout
}

// runsRollout checks `paddock dev` and a rollout, and returns where the cluster found the sentry and the agent.
func (m *offline) runsRollout(t *testing.T, paddock string) string {
	b := newBatch(t, nil, `{"id": "right", "steps": ["echo 42 > /a"], "verify": "grep -q 42 /a"}`, `{"id": "wrong", "verify": "test -e /a"}`)
	found := m.sh(t, 0, m.env, `
		"$1" dev --dir cluster --slots 1 >&2 &
		trap 'kill $!; wait $!' EXIT
		until [ -e cluster/env ]; do kill -0 $!; sleep 0.1; done
		. ./cluster/env
		paddock rollout "$2" --out "$3" >&2
		for name in paddock-sentry paddock-guest; do readlink -f "$(command -v $name)"; done`,
		paddock, b.tasks, b.out)
	results := b.results(t)
	require.Len(t, results, 2)
	for _, result := range results {
		assert.Equal(t, map[string]string{"right": "ok 1", "wrong": "ok 0"}[result.ID.String()], grade(result), transcript(result))
	}
	return found
}

func TestInstallFromThePackage(t *testing.T) {
	t.Parallel()
	const version = "1.2.3-rc.1"
	m := newOffline(t, "nomad", "consul", "vault")
	dist := exec.CommandContext(t.Context(), "../deploy/dist.sh", filepath.Join(m.dir, "dist"))
	dist.Env = append(dist.Environ(), "VERSION=1.2")
	assert.Contains(t, finish(t, dist).Stderr, "VERSION must be like 1.2.3")
	dist = exec.CommandContext(t.Context(), dist.Path, dist.Args[1:]...)
	dist.Env = append(dist.Environ(), "VERSION="+version, "QUICK=1")
	built := finish(t, dist)
	require.Zero(t, built.Code, built.Stderr)

	sh := func(script string) string {
		t.Helper()
		return m.sh(t, 0, m.env, script, "dist/paddock_"+version+"_"+runtime.GOARCH+".deb", "_"+version+"_linux_"+runtime.GOARCH)
	}
	assert.Equal(t, 3, strings.Count(sh(`cd dist && sha256sum --check SHA256SUMS`), ": OK\n"))
	assert.Equal(t, "1.2.3~rc.1\n", sh(`dpkg-deb --field "$1" Version`))
	sh(`dpkg-deb --extract "$1" root
		tar -xf "dist/paddock$2.tar.gz" && diff -r --no-dereference root/usr "paddock$2" && rm -r "paddock$2"
		tar -tf "dist/paddock-cli$2.tar.gz" | grep /bin/paddock`)
	assert.Contains(t, sh(`root/usr/bin/paddock version`), "paddock "+version+" ")

	licences := sh(`cat root/usr/share/doc/paddock/THIRD_PARTY_LICENSES`)
	for _, module := range []string{"Go", "gvisor.dev/gvisor", "github.com/hashicorp/nomad/api"} {
		assert.True(t, strings.Contains(licences, "\n==== "+module+" "), module)
	}
	assert.False(t, strings.Contains(licences, "Business Source License"))

	usr := filepath.Join(m.dir, "root", "usr")
	checkUnits(t, usr, filepath.Join(m.dir, "bin"))
	assert.Equal(t, usr+"/bin/paddock-sentry\n"+usr+"/bin/paddock-guest\n", m.runsRollout(t, usr+"/bin/paddock"))
}

// checkUnits has systemd read the units, with the package's programs where it looks for them.
func checkUnits(t *testing.T, usr, bin string) {
	units, err := filepath.Glob(usr + "/lib/systemd/system/*")
	require.NoError(t, err)
	require.NotEmpty(t, units)
	verify := exec.CommandContext(t.Context(), "sh", append([]string{"-ec", `
		mount -t tmpfs tmpfs /usr/local/sbin
		ln -s "$0"/bin/* "$1"/* /usr/local/sbin
		shift
		exec tools/run.sh systemd-analyze verify --man=no --recursive-errors=no "$@"`, usr, bin}, units...)...)
	verify.Dir, verify.SysProcAttr = "..", &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	out := finish(t, verify)
	assert.Zero(t, out.Code, out.Stderr)
	assert.NotContains(t, out.Stderr, "paddock-", "a warning about one of the units")

	nomad, err := os.ReadFile(usr + "/lib/systemd/system/paddock-nomad.service")
	require.NoError(t, err)
	assert.Contains(t, string(nomad), "\nKillMode=process\n")
	assert.NotRegexp(t, `(?m)^(Private|Protect|OOMScoreAdjust|ReadOnlyPaths|ReadWritePaths)`, string(nomad))
}

// goInstall makes a repository of the working tree $1, and installs from it by the module's own path.
// An overlay keeps the user's module cache as it is. It lies at the same path, so what is compiled is reused.
const goInstall = `
	export GIT_CONFIG_GLOBAL=$PWD/gitconfig GIT_CONFIG_NOSYSTEM=1 GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'
	git config --global user.name test
	git config --global user.email test@example.com
	git config --global "url.file://$PWD/repo.insteadOf" https://github.com/paddock-rl/paddock
	git init --quiet --bare --initial-branch main repo
	git --git-dir repo --work-tree "$1" add --all
	git --git-dir repo --work-tree "$1" commit --quiet --message Test

	modules=$(go env GOMODCACHE)
	mkdir layer && mount -t tmpfs tmpfs layer && mkdir layer/upper layer/work
	mount -t overlay overlay -o "lowerdir=$modules,upperdir=$PWD/layer/upper,workdir=$PWD/layer/work" "$modules"
	export GOBIN=$PWD/gobin GOPRIVATE=github.com/paddock-rl GOPROXY=file://$modules/cache/download GOSUMDB=off
	CGO_ENABLED=0 go install github.com/paddock-rl/paddock/cmd/...@main github.com/paddock-rl/paddock/plugins/nomad-driver-paddock@main

	# Without CGO_ENABLED=0, the agent would be a dynamic program like this one.
	cp /bin/true gobin/paddock-guest
	PADDOCK_CACHE=$PWD/cache gobin/paddock setup paddock-guest >&2
	gobin/paddock version`

func TestInstallWithGo(t *testing.T) {
	t.Parallel()
	m := newOffline(t, "nomad", "consul", "vault")
	// A build downloads only the go.mod files that it needs, and an install reads them all.
	graph := finish(t, exec.CommandContext(t.Context(), "go", "mod", "graph"))
	require.Zero(t, graph.Code, graph.Stderr)
	checkout, err := filepath.Abs("..")
	require.NoError(t, err)
	assert.Regexp(t, `^paddock 0\.0\.0-20231114221320-[0-9a-f]{12} `, m.sh(t, syscall.CLONE_NEWNS, os.Environ(), goInstall, checkout))

	found := m.runsRollout(t, filepath.Join(m.dir, "gobin", "paddock"))
	assert.Contains(t, found, m.dir+"/cache/v1/paddock-guest-")
}
