package build_test

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image/build"
)

// writerFunc is a log that a test reacts to.
type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

func TestInGVisor(t *testing.T) {
	h := newRealHost(t)
	base := h.bases["base"]

	t.Run("commands", func(t *testing.T) {
		const text = `FROM base
ARG WHO=world
ENV PATH=/opt/x:$PATH
USER nobody
WORKDIR /app/sub
RUN echo "$WHO $(id -un) $PWD ${PATH%%:*}" | tee out; printf unended >&2; sleep 300 &
USER root
SHELL ["/bin/bash", "-ec"]
RUN <<EOF
#!/usr/bin/env python3
open("script", "w").write("python")
EOF
RUN --mount=type=cache,target=/var/cache/x cat <<A > a && cat <<'B' > b && [[ -d /var/cache/x ]]
$WHO
A
$WHO
B
RUN ["test", "!", "-e", "/started"]
`
		m := h.must(t, text)
		files := h.files(t, m.Layers[1:]...)
		require.Equal(t, "755 65534:65534 dir", files["app"])
		require.Equal(t, "644 65534:65534 world nobody /app/sub /opt/x\n", files["app/sub/out"])
		require.Equal(t, "644 0:0 python", files["app/sub/script"])
		require.Equal(t, "644 0:0 world\n", files["app/sub/a"])
		require.Equal(t, "644 0:0 $WHO\n", files["app/sub/b"])
		require.NotContains(t, names(files), "pipes")
		require.Len(t, m.Layers, 5, "the last RUN changes nothing")
		require.Equal(t, base.Start, m.Start)
		require.Contains(t, h.log.String(), "\nworld nobody /app/sub /opt/x\nunended\n ---> layer sha256:")

		require.Equal(t, m, h.must(t, text))
		require.Zero(t, h.opened)
	})

	t.Run("copies", func(t *testing.T) {
		m := h.must(t, `FROM base
COPY rootfs /
COPY --chown=nobody:daemon --chmod=u+x,o= tool /bin
COPY --chown=daemon rootfs/tmp /opt/new/dir
RUN test -L /bin && test -L /lib && stat -c '%a %u:%g' /tmp /opt/new /opt && /bin/tool && cat /lib/extra
`, directory("rootfs"), directory("rootfs/lib"), regular("rootfs/lib/extra", "extra\n"),
			directory("rootfs/tmp").mode(0o700), regular("rootfs/tmp/f", "f").owner(1000), regular("tool", "#!/bin/sh\necho tool\n"))
		require.Contains(t, h.log.String(), "\n1777 0:0\n755 1:1\n755 0:0\ntool\nextra\n")
		files := h.files(t, m.Layers[1:]...)
		require.Equal(t, "740 65534:1 #!/bin/sh\necho tool\n", files["usr/bin/tool"])
		require.Equal(t, "644 0:0 f", files["tmp/f"])
		require.Equal(t, "644 1:1 f", files["opt/new/dir/f"])
	})

	t.Run("stages", func(t *testing.T) {
		const text = `FROM base AS maker
RUN mkdir -p /out/d && cd /out && echo 1 > a.so && ln a.so d/hard && ln -s a.so b.so && echo 2 > c.txt && chown 7:8 c.txt && ln -s out /link
FROM missing AS unused
FROM scratch
COPY --from=maker /link /all
COPY --link --from=0 /link/*.so /libs/
COPY --from=base /etc/passwd /etc/
COPY --chown=nobody <<EOF /all/d
in a root with no programs
EOF
`
		m := h.must(t, text)
		files := h.files(t, m.Layers...)
		require.Contains(t, files["etc/passwd"], "nobody")
		require.True(t, files["all/a.so"] == "= all/d/hard" || files["all/d/hard"] == "= all/a.so", "one is a hard link to the other")
		for _, name := range []string{"etc/passwd", "all/a.so", "all/d/hard"} {
			delete(files, name)
		}
		require.Equal(t, map[string]string{
			"all": "755 0:0 dir", "all/d": "755 0:0 dir", "libs": "755 0:0 dir", "etc": "755 0:0 dir",
			"all/b.so": "-> a.so", "all/c.txt": "644 7:8 2\n",
			"libs/a.so": "644 0:0 1\n", "libs/b.so": "644 0:0 1\n",
			"all/d/EOF": "644 65534:65534 in a root with no programs\n",
		}, files)

		require.Equal(t, m, h.must(t, text))
		require.Zero(t, h.opened)

		// The source stage changes, and the files that are taken from it do not.
		require.Equal(t, m, h.must(t, strings.Replace(text, "RUN ", "RUN touch /other && ", 1)))
		require.Equal(t, 3, h.opened)
	})

	t.Run("extended attributes and capabilities", func(t *testing.T) {
		const raw = `b"\1\0\0\2\0\40" + bytes(14)`
		text := `FROM base AS maker
RUN mkdir /out && touch /out/f && python3 -c 'import os; os.setxattr("/out/f", "user.a", b"1"); os.setxattr("/out/f", "security.capability", ` + raw + `)'
FROM base
COPY --from=maker --chown=7 /out /in
RUN python3 -c 'import os; assert os.getxattr("/in/f", "security.capability") == ` + raw + `; open("/seen", "wb").write(os.getxattr("/in/f", "user.a"))'
`
		for _, value := range []string{"1", "2"} {
			m := h.must(t, strings.Replace(text, `b"1"`, `b"`+value+`"`, 1))
			require.Equal(t, "644 0:0 "+value, h.files(t, m.Layers[1:]...)["seen"])
		}
	})

	t.Run("a whole stage", func(t *testing.T) {
		m := h.must(t, "FROM scratch AS small\nADD a /\nFROM scratch\nCOPY --from=small / /\nCOPY --from=small / /again",
			regular("a", tarOf(directory("d").mode(0o1777), symlink("s", "d"), regular("s/f", "f"))))
		files := h.files(t, m.Layers...)
		for _, prefix := range []string{"", "again/"} {
			require.Equal(t, "1777 0:0 dir", files[prefix+"d"])
			require.Equal(t, "644 0:0 f", files[prefix+"d/f"])
		}
		require.NotRegexp(t, `paddock|dev/`, names(files))
	})

	t.Run("set-up", func(t *testing.T) {
		from := base
		from.WorkDir = "/not/yet"
		m, err := h.builder().Setup(t.Context(), from, []string{"[[ ! -e /started ]] && pwd > here && mv /etc/debian_version ."}, false)
		require.NoError(t, err)
		files := h.files(t, m.Layers[1:]...)
		require.Equal(t, "644 0:0 /not/yet\n", files["not/yet/here"])
		require.Contains(t, files, "etc/.wh.debian_version")
		m.Layers = from.Layers
		require.Equal(t, from, m)
	})

	t.Run("failures", func(t *testing.T) {
		big := gzipped(tarOf(regular("large", strings.Repeat("x", 80<<20))))
		for instruction, message := range map[string]string{
			"RUN echo oops; exit 3":         "`echo oops; exit 3` failed with exit code 3",
			"COPY --chown=ghost f /f":       `no user "ghost"`,
			"COPY f /etc/passwd/f":          "is not a directory",
			"COPY --from=base /absent /":    `"/absent" is not in the stage`,
			"ADD big.tar.gz /":              "space",
			"RUN ln -s ../../../up /escape": "leads outside the root",
		} {
			cached := len(h.cache)
			_, err := h.try(t, "FROM base\n\n"+instruction, regular("f", "f"), regular("big.tar.gz", big))
			requireRefusal(t, err, 3, message)
			require.Len(t, h.cache, cached)
		}
	})

	t.Run("output streams, and a build can be cancelled", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		b := h.builder()
		b.Log = writerFunc(func(p []byte) {
			if string(p) == "42\n" {
				cancel()
			}
		})
		_, err := b.Dockerfile(ctx, build.Dockerfile{Text: "FROM base\nRUN echo $((6*7)); sleep 3000"})
		require.ErrorIs(t, err, context.Canceled)
		require.Zero(t, h.live)
	})
}
