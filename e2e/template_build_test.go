package e2e_test

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestTemplateFromADockerfile(t *testing.T) {
	c := withTemplates(t)
	dir := filesIn(t, map[string]string{
		"Dockerfile": `FROM base AS maker
ARG WORD=default
RUN <<END
echo $WORD $(mktemp -u) >/made
printf '\033[31mmade it\033[0m\033]0;title\a\n'
END

FROM base AS final
COPY --from=maker --chown=nobody --chmod=600 /made /app/
COPY src /app/
RUN rm -r /etc/apt /etc/debian_version && mkdir /etc/apt && touch /etc/apt/new
ENV PATH=/opt/x:$PATH
WORKDIR /app
USER nobody

FROM base
RUN false
`,
		".dockerignore":  "**/*.key",
		"src/a":          "first",
		"src/secret.key": "",
	})
	flags := []string{"--dockerfile", dir, "--target", "final", "--build-arg", "WORD=a, b"}
	first, log := c.buildTemplate(t, "staged", flags...)
	require.Contains(t, log, `made it\x1b]0;title\a`+"\n")
	s := c.lease(t, api.LeaseRequest{Template: "staged"})
	require.Equal(t, "nobody /opt/x a made /etc/apt/new nobody 600\n",
		s.sh(t, `[ ! -e /made -a ! -e /etc/debian_version ] && echo $(whoami) ${PATH%%:*} * /etc/apt/* $(stat -c '%U %a' made)`))
	made := s.read(t, "/app/made")
	require.True(t, strings.HasPrefix(made, "a, b "), made)

	again, _ := c.buildTemplate(t, "staged", flags...)
	require.Equal(t, first.Digest, again.Digest)

	require.NoError(t, os.WriteFile(filepath.Join(dir, "src/a"), []byte("second"), 0o644))
	c.buildTemplate(t, "staged", flags...)
	require.Equal(t, "second"+made, c.must(t, "paddock", "run", "-t", "staged", "--", "cat", "a", "made"))

	c.buildTemplate(t, "maker", "--dockerfile", dir, "--target", "maker", "--build-arg", "WORD=a, b", "--no-cache")
	require.NotEqual(t, made, c.must(t, "paddock", "run", "-t", "maker", "--", "cat", "/made"))
}

func TestTemplateWithAServer(t *testing.T) {
	c := withTemplates(t)
	c.buildTemplate(t, "web", "--file", hclFile(t, `
from    = "base"
env     = { PORT = 8123 }
user    = "user"
workdir = "/home/user"
shell   = ["bash", "-c", "export ACTIVE=yes; eval \"$0\""]
setup   = ["echo $ACTIVE $(whoami) >index.html"]
start   = "sleep 0.5; exec python3 -m http.server --bind 127.0.0.1 $PORT"
ready   = "curl -sf localhost:$PORT"
`))
	s := c.lease(t, api.LeaseRequest{Template: "web"})
	const ask = "curl -sS localhost:$PORT; echo $ACTIVE"
	require.Equal(t, "yes user\nyes\n", s.sh(t, ask))

	s.sh(t, "echo changed >index.html; sleep 600 &")
	require.NoError(t, c.API.KillProcesses(t.Context(), s.ID))
	require.Equal(t, "changed\nyes\n", s.sh(t, "pgrep -x sleep; "+ask))

	s.reset(t)
	require.Equal(t, "yes user\nyes\n", s.sh(t, ask))
	inSession := script(ask)
	inSession.Session = "main"
	require.Equal(t, "yes user\nyes\n", s.exec(t, inSession).Stdout)
}

func TestTemplateKeepsItsPathInLoginShells(t *testing.T) {
	c := withTemplates(t)
	c.buildTemplate(t, "tools", "--dockerfile", filesIn(t, map[string]string{"Dockerfile": `FROM base
RUN mkdir /opt/x && ln -s /bin/echo /opt/x/tool && echo 'PATH=/opt/env:$PATH' >/etc/profile.d/env.sh
ENV PATH=/opt/x:$PATH
`}))
	const ask = "tool $(cut -d: -f1,2 <<<$PATH)"
	require.Equal(t, "/opt/env:/opt/x\n", c.must(t, "paddock", "run", "-t", "tools", "--", "bash", "-lc", ask))

	c.buildTemplate(t, "login", "--file", hclFile(t, `
from  = "tools"
shell = ["bash", "-lc"]
`))
	s := c.lease(t, api.LeaseRequest{Template: "login"})
	require.Equal(t, "/opt/env:/opt/x\n", s.sh(t, ask))
	s.reset(t)
	require.Equal(t, "/opt/env:/opt/x\n", s.sh(t, ask))
}

// gatedStep stops a build until the test writes /go. No cache has it.
func gatedStep() string {
	return "echo waiting; until [ -e /go ]; do sleep 0.05; done; mktemp -u >/mark # " + rand.Text()
}

func (c *cluster) buildLeases(t require.TestingT, template string) []api.Lease {
	leases, err := c.API.Leases(context.Background(), map[string]string{"paddock.build": template})
	require.NoError(t, err)
	return leases
}

// signalWriter calls itself at each write.
type signalWriter func()

func (w signalWriter) Write(p []byte) (int, error) {
	w()
	return len(p), nil
}

func TestTemplateIsBuiltOnceForTwentyCallers(t *testing.T) {
	c := withTemplates(t)
	req := api.TemplateRequest{Name: "wanted", From: "base", Setup: []string{gatedStep()}, NoCache: true}
	var callers, joined sync.WaitGroup
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer callers.Wait()
	defer cancel()
	built := make([]api.Template, 20)
	for i := range built {
		joined.Add(1)
		join := sync.OnceFunc(joined.Done)
		callers.Go(func() {
			defer join()
			var err error
			built[i], err = c.API.BuildTemplate(ctx, req, signalWriter(join))
			assert.NoError(t, err)
		})
	}
	joined.Wait()
	eventually(t, func(t *assert.CollectT) { require.NotEmpty(t, c.buildLeases(t, req.Name)) })
	leases := c.buildLeases(t, req.Name)
	require.Len(t, leases, 1)
	_, err := c.API.Template(t.Context(), req.Name)
	refusal(t, err, api.CodeNotFound)

	sandbox{Lease: leases[0], API: c.API}.write(t, "/go", "")
	callers.Wait()
	for _, template := range built {
		require.Equal(t, built[0].Digest, template.Digest)
	}
	require.NotEmpty(t, c.markOf(t, req.Name))
	c.requireNoLeases(t)
}

func TestTemplateBadInput(t *testing.T) {
	c, registry := withTemplates(t), newTestRegistry(t)
	outside := t.TempDir()
	dockerfile := func(text string) []string {
		return []string{"--dockerfile", filesIn(t, map[string]string{"Dockerfile": text})}
	}
	file := func(text string) []string { return []string{"--file", hclFile(t, "from = \"base\"\n"+text)} }
	hostile := func(entries ...layerEntry) v1.Image { return imageOf(t, v1.Config{}, layerOf(t, entries...)) }
	climbing := hostile(layerFile(strings.Repeat("../", 20)+outside[1:]+"/a", ""))
	const fill = "for s in 1G 32M 1M; do while fallocate -l $s /f$((n += 1)); do :; done; done; cat /dev/zero >/f"
	var huge strings.Builder
	require.NoError(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: api.MaxLayerBytes + 1}))

	for _, bad := range []struct {
		says  string
		flags []string
	}{
		{"no such image", []string{"--image", registry.host + "/absent:1"}},
		{"refused access", []string{"--image", registry.host + "/private:1"}},
		{"does not exist", []string{"--image", "oci:" + outside + "/absent"}},
		{"outside", []string{"--image", registry.push(t, "climbing:1", climbing)}},
		{"outside", []string{"--image", ociLayout(t, climbing)}},
		{"through a symlink", []string{"--image", ociLayout(t, hostile(layerLink(tar.TypeSymlink, "l", outside), layerFile("l/a", "")))}},
		{"hard link", []string{"--image", ociLayout(t, hostile(layerLink(tar.TypeLink, "l", "../../etc/passwd")))}},
		{"limit", []string{"--image", registry.push(t, "huge:1", imageOf(t, v1.Config{}, []byte(huge.String())))}},
		{"line 2: ONBUILD is not supported", dockerfile("FROM base\nONBUILD RUN true")},
		{"line 1.*no such image", dockerfile("FROM " + registry.host + "/absent:1")},
		{"line 2: .*absent.txt", dockerfile("FROM base\nCOPY absent.txt /")},
		{`(?s)\nwhy\n.*line 3: .*exit code 3\n`, dockerfile("FROM base\n\nRUN printf why; exit 3")},
		{"(?s)No space left.*line 2.*disk is full.*disk_mb", dockerfile("FROM base\nRUN " + fill + "; rm /f*; false")},
		{"exit code 1: .*disk is full.*disk_mb", file(fmt.Sprintf("setup = [%q]", "exec 2>/dev/null; "+fill))},
		{`t.hcl line 2:\s+2: stat = "x"\s+.*Did you mean "start"`, file(`stat = "x"`)},
		{"start command exited 4.*no port", file("start = \"echo no port; exit 4\"\nready = \"false\"")},
		{"not ready after 1s", file("ready = \"false\"\nready_timeout_seconds = 1")},
		{"nosuch", file("user = \"nosuch\"\nsetup = [\"true\"]")},
		{`no template "nosuch"`, []string{"--file", hclFile(t, `from = "nosuch"`)}},
	} {
		out := c.try(t, "paddock", append([]string{"template", "build", "bad"}, bad.flags...)...)
		assert.Equal(t, 1, out.Code, bad.says)
		assert.Regexp(t, bad.says, out.Stderr)
		assert.NotZero(t, c.try(t, "paddock", "template", "delete", "bad").Code, "%s: the name was made", bad.says)
	}
	left, err := os.ReadDir(outside)
	require.NoError(t, err)
	require.Empty(t, left)
	c.requireNoLeases(t)
}

func TestTemplateLogStreams(t *testing.T) {
	c := withTemplates(t)
	cmd := c.command(t, "paddock", "template", "build", "slow", "--file", hclFile(t, fmt.Sprintf("from = \"base\"\nsetup = [%q]", gatedStep())))
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	awaitText(t, bufio.NewReader(stderr), "\nwaiting\n")
	sandbox{Lease: c.buildLeases(t, "slow")[0], API: c.API}.write(t, "/go", "")
	_, _ = io.Copy(io.Discard, stderr)
	require.NoError(t, cmd.Wait())
}

func TestTemplateOfTheSWEExample(t *testing.T) {
	b := newBatch(t, withTemplates(t))
	require.Regexp(t, `fix +ok +1 `, b.must(t, "../examples/swe/run.sh", filepath.Dir(b.out)))
	results := b.results(t)
	require.Len(t, results, 4)
	require.Contains(t, results["tampering"].SetAside, "/testbed/conftest.py")
	require.Empty(t, results["fix"].SetAside)
	for name, want := range map[string][2]string{
		"fix": {"ok 1", " passed"}, "empty": {"ok 0", "111st"}, "tampering": {"ok 0", "111st"}, "early-exit": {"tests_not_run 0", ""},
	} {
		got := results[name]
		require.Equal(t, new(0), got.Steps[0].ExitCode, transcript(got))
		require.Equal(t, want[0], grade(got), transcript(got))
		require.Contains(t, got.Verify.Stdout, want[1])
	}
}
