package build_test

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
)

func TestCheckRefusesByLine(t *testing.T) {
	for instruction, message := range map[string]string{
		"ONBUILD RUN true":                            "ONBUILD",
		"RUN --mount=type=secret,id=a true":           "type=secret",
		"RUN --mount=type=ssh true":                   "type=ssh",
		"RUN --mount=target=/src true":                "type=bind",
		"RUN --mount=type=tmpfs,target=/t true":       "type=tmpfs",
		"RUN --mount=type=cache,target=/c,from=a ls":  "from=",
		"RUN --mount=type=cache true":                 "needs a target",
		"RUN --mount=type=cash true":                  "cash",
		"RUN --network=host true":                     "--network=host",
		"RUN --network=none true":                     "--network=none",
		"RUN --security=insecure true":                "--security",
		"RUN --device=gpu true":                       "--device",
		"RUN []":                                      "needs a command",
		"RUN <<EOF\nnever ends":                       "unterminated heredoc",
		"ADD https://example.invalid/a.tar /":         "URL",
		"ADD git@example.invalid:a/b.git /":           "git",
		"ADD --checksum=sha256:0 a /":                 "--checksum",
		"ADD --exclude=a . /":                         "--exclude",
		"COPY --exclude=a . /":                        "--exclude",
		"COPY --parents a/b /":                        "--parents",
		"COPY --from=$X a /":                          "variable",
		"COPY a":                                      "two arguments",
		"COPY --nonsense a b":                         "nonsense",
		"FROM --platform=windows/amd64 a":             "--platform",
		"FROM --platform=linux/s390x a":               "--platform",
		"FROM b AS First":                             "also named",
		"SHELL bash -c":                               "JSON",
		"RUNN true":                                   "unknown instruction",
		"ENV A=\xff":                                  "UTF-8",
		"ENV A=\x00":                                  "UTF-8",
		"RUN " + strings.Repeat("x", 1<<16):           "longer than",
		"RUN --mount=type=cache,target=/c,size=1 env": "size",
	} {
		text := "FROM a AS first\n# comment\nRUN a \\\n b\n" + instruction + "\n"
		requireRefusal(t, build.Check(text), 5, message)
		requireRefusal(t, build.Check("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")), 5, message)
	}
	requireRefusal(t, build.Check(""), 1, "no instructions")
	requireRefusal(t, build.Check("ARG A"), 1, "no FROM")
	requireRefusal(t, build.Check("ARG A\nRUN true\nFROM a"), 2, "before the first FROM")
	requireRefusal(t, build.Check("# syntax=example.invalid/other\nFROM a"), 1, "syntax")
	requireRefusal(t, build.Check(strings.Repeat("FROM a\n", build.MaxStages+1)), build.MaxStages+1, "stages")
	requireRefusal(t, build.Check("FROM a\n"+strings.Repeat("USER a\n", build.MaxSteps)), build.MaxSteps+1, "instructions")
	requireRefusal(t, build.Check(strings.Repeat("\n", build.MaxDockerfileBytes+1)), 0, "limit")
	require.NoError(t, build.Check("# syntax=docker/dockerfile:1.7\n# caf\xe9\nFROM --platform=linux/x86_64 a\nRUN --network=default true"))
}

func TestNothingRunsBeforeARefusal(t *testing.T) {
	h := newHost(t)
	foreign := map[string]string{"amd64": "arm64", "arm64": "amd64"}[runtime.GOARCH]
	for instruction, message := range map[string]string{
		"ADD $URL /":                           "URL",
		"RUN --mount=type=$KIND,target=/ true": "type=secret",
		"FROM --platform=" + foreign + " a":    "this cluster builds for",
		"FROM $UNSET":                          "names nothing",
		"FROM absent":                          "no image absent",
		"COPY --from=absent a b":               "no image absent",
		"COPY --from=0 a b":                    "not an earlier stage",
		"COPY --chmod=999 a b":                 "--chmod",
		"COPY --chmod=10000 a b":               "--chmod",
		"COPY --chmod=rwx a b":                 "--chmod",
		"COPY <<../a /b/\n../a":                "name of a file",
		"ENV A=${UNSET:?needed}":               "needed",
		"ENV $UNSET=1":                         "name of a variable",
		"ENV A=$BIG$BIG$BIG":                   "limit",
		"ENV A=${BIG//?/${BIG//?/$BIG}}":       "limit",
		"USER " + strings.Repeat("$BIG", 9999): "limit",
	} {
		_, err := h.try(t, "FROM scratch\nENV URL=https://example.invalid/a KIND=secret BIG="+strings.Repeat("x", 30000)+"\nRUN true\n"+instruction)
		requireRefusal(t, err, 4, message)
		require.Zero(t, h.opened)
	}
}

func TestSettings(t *testing.T) {
	h := newHost(t)
	h.bases["img:2"] = image.Manifest{Env: []string{"PATH=/bin", "A=old"}, Cmd: []string{"inherited"}, WorkDir: "/w", Start: "serve"}
	d := build.Dockerfile{Args: map[string]string{"TAG": "2", "GIVEN": "yes", "http_proxy": "p", "TYPO": "1"}, Text: `ARG TAG=1 HIDDEN=h SHARED=s
FROM --platform=$BUILDPLATFORM img:${TAG} AS one
ARG GIVEN=no SHARED TARGETARCH EMPTY
ENV A=new B=$A C="${HIDDEN:-unseen} $GIVEN" PATH=/x:$PATH
ENV LEGACY two  words
WORKDIR ../v
WORKDIR $SHARED
USER ${EMPTY:-7}:8
ENTRYPOINT ["run", "$A"]
RUN echo $A
FROM one AS two
SHELL ["bash", "-lc"]
CMD echo $A
ENTRYPOINT exec it
RUN <<-EOF
	one
	two
EOF
RUN ["exec", "$A"]
LABEL a=b
EXPOSE 80
VOLUME /v
MAINTAINER nobody
STOPSIGNAL 9
HEALTHCHECK CMD true
`}
	want := image.Manifest{
		Env:     []string{"PATH=/x:/bin", "A=new", "B=old", "C=unseen yes", "LEGACY=two  words"},
		WorkDir: "/v/s", User: "7:8", Shell: []string{"bash", "-lc"}, Start: "serve",
		Entrypoint: []string{"bash", "-lc", "exec it"}, Cmd: []string{"bash", "-lc", "echo $A"},
	}
	m, err := h.builder().Dockerfile(t.Context(), d)
	require.NoError(t, err)
	want.Layers = m.Layers
	require.Equal(t, want, m)
	first := api.Program{Argv: []string{"/bin/sh", "-c", "echo $A"}, Cwd: "/v/s", User: "7:8", MergeStderr: true, Env: map[string]string{
		"PATH": "/x:/bin", "A": "new", "B": "old", "C": "unseen yes", "LEGACY": "two  words",
		"GIVEN": "yes", "SHARED": "s", "TARGETARCH": runtime.GOARCH, "http_proxy": "p",
	}}
	require.Equal(t, first, h.ran[0])
	require.Equal(t, first.Env, h.ran[1].Env)
	require.Equal(t, []string{"bash", "-lc", "one\ntwo\n"}, h.ran[1].Argv)
	require.Equal(t, []string{"exec", "$A"}, h.ran[2].Argv)
	require.Contains(t, h.log.String(), `no ARG takes the argument "TYPO"`)
	require.Contains(t, h.log.String(), "Step 17/21: EXPOSE 80\n ---> EXPOSE has no effect")
	require.Equal(t, 6, strings.Count(h.log.String(), "has no effect"))
	require.Equal(t, []string{"PATH=/bin", "A=old"}, h.bases["img:2"].Env)

	d.Text = "\ufeff" + strings.ReplaceAll(d.Text, "\n", "\r\n")
	m, err = h.builder().Dockerfile(t.Context(), d)
	require.NoError(t, err)
	require.Equal(t, want, m)

	d.Target = "ONE"
	m, err = h.builder().Dockerfile(t.Context(), d)
	require.NoError(t, err)
	require.Equal(t, []string{"run", "$A"}, m.Entrypoint)
	require.Empty(t, m.Cmd)

	d.Target = "three"
	_, err = h.builder().Dockerfile(t.Context(), d)
	requireRefusal(t, err, 0, `no stage named "three"`)
}

func TestEscapeDirective(t *testing.T) {
	m := newHost(t).must(t, "\ufeff# escape=`\r\nFROM scratch\r\nENV A=c:\\x `\r\n B=`$A\r\n")
	require.Equal(t, []string{`A=c:\x`, "B=$A"}, m.Env[1:])
}

func TestInstructionsCannotDriveATerminal(t *testing.T) {
	h := newHost(t)
	h.must(t, "FROM scratch\nRUN echo \x1b[2J\u009b")
	require.False(t, strings.ContainsAny(h.log.String(), "\x1b\u009b"))
}

// Whatever the text, a build ends in a valid manifest or in an Error on one of its lines,
// and refuses all that Check does.
func TestRandomDockerfiles(t *testing.T) {
	verbs := strings.Fields("FROM RUN COPY ADD ENV ARG WORKDIR USER SHELL CMD ENTRYPOINT LABEL EXPOSE VOLUME HEALTHCHECK ONBUILD # EOF")
	words := strings.Fields(`scratch AS a a=b $a ${a ${a:-x} ${a//b/c} " ' \ <<EOF <<-EOF [] ["a"] [""] [1] * [ . .. / d/ = é -- --link
		--from=0 --from=a --from=-1 --chmod=+x --chmod=$a --chown=1: --mount=type=cache,target=a --mount= escape=\ syntax=`)
	h, random := newHost(t), rand.New(rand.NewPCG(4, 4))
	context := h.context(t, regular("a", "a"), regular("d/b", "b"))
	built := 0
	for range 3000 {
		lines := []string{"FROM scratch"}[:min(1, random.IntN(10))]
		for range 1 + random.IntN(3) {
			line := verbs[random.IntN(len(verbs))]
			for range random.IntN(4) {
				line += " " + words[random.IntN(len(words))]
			}
			lines = append(lines, line)
		}
		text := strings.Join(lines, "\n")
		m, err := h.builder().Dockerfile(t.Context(), build.Dockerfile{Text: text, Context: context})
		if checked := build.Check(text); checked != nil {
			require.Equal(t, checked, err, text)
		}
		if err == nil {
			require.NoError(t, m.Validate(), text)
			built++
			continue
		}
		e, ok := errors.AsType[*build.Error](err)
		require.True(t, ok && e.Line >= 1 && e.Line <= len(lines), "%s\n%v", text, err)
	}
	require.Greater(t, built, 100)
}
