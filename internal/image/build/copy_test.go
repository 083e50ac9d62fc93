package build_test

import (
	"archive/tar"
	"compress/gzip"
	"encoding/base64"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// tarXZ holds a file f with the text "packed".
const tarXZ = "/Td6WFoAAATm1rRGAgAhARYAAAB0L+Wj4Af/AENdADMAM1AYaImDAdzibkdnUCbaMYkclpBPWVwqyA2vshrqXeB6UvwBMMS0jKw38DCvh+fWORlRzjVA0WWTx7camamKpgAAAM7yOWSYBs9WAAFfgBAAAADyiXLfscRn+wIAAAAABFla"

func gzipped(data string) string {
	var out strings.Builder
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	io.WriteString(w, data)
	w.Close()
	return out.String()
}

func TestWhereCopiesLand(t *testing.T) {
	h := newHost(t)
	context := []entry{
		regular("z.txt", "z"), regular("d/sub/b.py", "b"), regular("d/.dot", ""), regular("a.txt", "a"), directory("empty"),
		symlink("link", "d/sub"), symlink("host", "/etc/passwd"), symlink("d/abs", "/a.txt"), symlink("loop", "loop"),
		regular("two words", "w"), regular("a[0]", "0"),
	}
	for instruction, want := range map[string]string{
		"COPY a.txt /x":                     "x",
		"COPY a.txt /x/":                    "x x/a.txt",
		"COPY a.txt x/y/.":                  "x x/y x/y/a.txt",
		"COPY ../../a.txt ../../x":          "x",
		"COPY z.txt a.txt /":                "a.txt z.txt",
		"COPY *.txt absent* /x/":            "x x/a.txt x/z.txt",
		"COPY absent* /x/":                  "",
		"COPY d /x":                         "x x/.dot x/abs x/sub x/sub/b.py",
		"COPY d/* /x/":                      "x x/.dot x/abs x/b.py",
		"COPY link a.txt /x":                "x x/a.txt x/b.py",
		"COPY l?nk/*.py /":                  "b.py",
		"COPY empty /x":                     "x",
		`COPY ["two words", "a[[]0]", "/"]`: "a[0] two words",
		"COPY <<A <<B /x/\nA\nB":            "x x/A x/B",
		"WORKDIR /w\nCOPY a.txt .":          "w w/a.txt",
	} {
		require.Equal(t, want, names(h.files(t, h.must(t, "FROM scratch\n"+instruction, context...).Layers...)), instruction)
	}
	for instruction, message := range map[string]string{
		"COPY absent /":     `"absent" is not in the build context`,
		"COPY host /":       `"host" is not in the build context`,
		"COPY a.txt/x /":    "is not in the build context",
		"COPY loop /":       "too many symlinks",
		"COPY *.txt /x":     "must be a directory",
		"COPY a[ /":         "not a valid pattern",
		"COPY a.txt /.wh.x": ".wh.",
	} {
		_, err := h.try(t, "FROM scratch\n"+instruction, context...)
		requireRefusal(t, err, 2, message)
	}
	_, err := h.try(t, "FROM scratch\nCOPY a /")
	requireRefusal(t, err, 2, "is not in the build context")
}

func TestWhatCopiesHold(t *testing.T) {
	h := newHost(t)
	m := h.must(t, `FROM scratch
ARG V=1 MODE=4750
COPY d /plain
COPY --chown=5 --chmod=a=rX d /x/symbolic
COPY --chown=5:6 --chmod=$MODE d/abs /octal
COPY <<A <<-"B" /
"$V" \$V
A
	$V
	B
`, regular("target", "t"), regular("d/z", "z").mode(0o2700).owner(9), directory("d/s").mode(0o700), hardLink("d/a", "d/z"), symlink("d/abs", "/target"))
	require.Equal(t, map[string]string{
		"plain": "755 0:0 dir", "plain/a": "2700 0:0 z", "plain/z": "= plain/a", "plain/s": "700 0:0 dir", "plain/abs": "-> /target",
		"x": "755 5:5 dir", "x/symbolic": "555 5:5 dir", "x/symbolic/a": "555 5:5 z", "x/symbolic/z": "= x/symbolic/a",
		"x/symbolic/s": "555 5:5 dir", "x/symbolic/abs": "-> /target",
		"octal": "4750 5:6 t", "A": "644 0:0 \"1\" $V\n", "B": "644 0:0 $V\n",
	}, h.files(t, m.Layers...))
}

func TestAddUnpacksArchives(t *testing.T) {
	h := newHost(t)
	device := entry{Header: tar.Header{Typeflag: tar.TypeChar, Name: "null"}}
	archive := tarOf(directory("./").mode(0o700), regular("/d/f", "f").owner(3), hardLink("g", "./d/f"), symlink("s", "d"), device)
	for _, data := range []string{archive, gzipped(archive)} {
		require.Equal(t, map[string]string{
			"x": "755 0:0 dir", "x/d": "755 0:0 dir", "x/d/f": "644 3:3 f", "x/g": "= /x/d/f", "x/s": "-> d",
		}, h.files(t, h.must(t, "FROM scratch\nADD any /x", regular("any", data)).Layers...))
		for _, instruction := range []string{"COPY any /x", "ADD --unpack=false any /x"} {
			require.Equal(t, "x", names(h.files(t, h.must(t, "FROM scratch\n"+instruction, regular("any", data)).Layers...)))
		}
	}
	xz, err := base64.StdEncoding.DecodeString(tarXZ)
	require.NoError(t, err)
	m := h.must(t, "FROM scratch\nADD --chown=4 a /", regular("a", string(xz)))
	require.Equal(t, map[string]string{"f": "644 4:4 packed"}, h.files(t, m.Layers...))

	for _, data := range []string{"", "BZh is text", gzipped("no tar"), gzipped(strings.Repeat("no tar", 999)), strings.Repeat("\x00", 2048)} {
		m := h.must(t, "FROM scratch\nADD a.tar.gz /", regular("a.tar.gz", data))
		require.Equal(t, map[string]string{"a.tar.gz": "644 0:0 " + data}, h.files(t, m.Layers...))
	}
}

func TestAStepSeesWhatItHasWritten(t *testing.T) {
	h := newHost(t)
	m := h.must(t, "FROM scratch\nADD a more /x/",
		regular("a", tarOf(regular("d/early", ""), directory("d").mode(0o700).owner(2), symlink("s", "d"), regular("s/late", ""))),
		regular("more/s", ""), directory("more/e"))
	require.Equal(t, map[string]string{
		"x": "755 0:0 dir", "x/d": "700 2:2 dir", "x/d/early": "644 0:0 ", "x/d/late": "644 0:0 ", "x/s": "644 0:0 ", "x/e": "755 0:0 dir",
	}, h.files(t, m.Layers...))
}

func TestAddRefusesBadArchives(t *testing.T) {
	h := newHost(t)
	good := tarOf(regular("a", strings.Repeat("a", 5000)), regular("b", "b"))
	wrongSum := []byte(gzipped(good))
	wrongSum[len(wrongSum)-6]++
	var huge strings.Builder
	require.NoError(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: 1 << 40}))
	for data, message := range map[string]string{
		tarOf(regular("../up", "")):            "outside its root",
		tarOf(hardLink("l", "../etc/shadow")):  "outside its root",
		tarOf(symlink("l", "../../../../etc")): "outside the root",
		tarOf(regular(".wh.etc", "")):          ".wh.",
		good[:3000]:                            "cannot unpack",
		good[:5700]:                            "cannot unpack",
		string(wrongSum):                       "cannot unpack",
		huge.String():                          "limit",
	} {
		_, err := h.try(t, "FROM scratch\nADD a /x", regular("a", data))
		requireRefusal(t, err, 2, message)
	}
	require.Empty(t, h.cache)
}
