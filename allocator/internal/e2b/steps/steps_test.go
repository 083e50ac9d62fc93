package steps_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/steps"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/build"
)

var base = steps.Base{Ref: "debian:12", User: "user"}

func TestTextStaysText(t *testing.T) {
	pieces := []string{
		"a", "é", " ", "\t", "\n", "\r\n", "\\", "\\\n", `"`, "'", "`", "$(id)", "$ ", "#", "=", ",", "[", "]", "<<EOF", "\nEOF\n",
		"\nRUN evil\n", "--from=x", "\u2028", "$\n", "$\"", "$\\",
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		text := "x"
		for range random.IntN(6) {
			text += pieces[random.IntN(len(pieces))]
		}
		plan, err := steps.Translate(base, []steps.Step{
			{Type: "ENV", Args: []string{"A", text, "B", text}},
			{Type: "WORKDIR", Args: []string{text}},
			{Type: "COPY", Args: []string{text, text}, FilesHash: "hash"},
			{Type: "RUN", Args: []string{text}},
		})
		require.NoError(t, err)
		file := plan.Dockerfile.Text
		require.NoError(t, build.Check(file), file)
		tree, err := parser.Parse(strings.NewReader(file))
		require.NoError(t, err)
		require.Len(t, tree.AST.Children, len(plan.Lines), file)

		var args []string
		for name, value := range plan.Dockerfile.Args {
			args = append(args, name+"="+value)
		}
		var got []string
		for i, node := range tree.AST.Children {
			require.Equal(t, i+1, node.StartLine)
			instruction, err := instructions.ParseInstruction(node)
			require.NoError(t, err)
			if c, ok := instruction.(instructions.SupportsSingleWordExpansion); ok {
				require.NoError(t, c.Expand(func(word string) (string, error) {
					word, _, err := shell.NewLex('\\').ProcessWord(word, shell.EnvsFromSlice(args))
					return word, err
				}), file)
			}
			switch c := instruction.(type) {
			case *instructions.EnvCommand:
				got = append(got, c.Env[0].Value, c.Env[1].Value)
			case *instructions.WorkdirCommand:
				got = append(got, c.Path)
			case *instructions.CopyCommand:
				got = append(got, c.DestPath)
			case *instructions.RunCommand:
				if plan.Lines[i].Step == "4" {
					got = append(got, c.CmdLine[len(c.CmdLine)-1])
				}
			}
		}
		require.Equal(t, []string{text, text, text, text, text}, got, file)
	}
}

func TestMalformedStepsAreNamed(t *testing.T) {
	for _, step := range []steps.Step{
		{Type: "VOLUME", Args: []string{"/a"}},
		{Type: "RUN"},
		{Type: "RUN", Args: []string{" "}},
		{Type: "RUN", Args: []string{"a\x00"}},
		{Type: "RUN", Args: []string{"true", "root\nRUN evil"}},
		{Type: "USER", Args: []string{"a b"}},
		{Type: "ENV", Args: []string{"A"}},
		{Type: "ENV", Args: []string{"A=B C", "1"}},
		{Type: "COPY", Args: []string{"a", "b"}},
		{Type: "COPY", Args: []string{"a"}, FilesHash: "hash"},
		{Type: "COPY", Args: []string{"a", "b", "x --from=y"}, FilesHash: "hash"},
		{Type: "COPY", Args: []string{"a", "b", "", "9"}, FilesHash: "hash"},
	} {
		_, err := steps.Translate(base, []steps.Step{{Type: "RUN", Args: []string{"true"}}, step})
		require.Equal(t, api.CodeInvalid, api.CodeOf(err), step)
		require.ErrorContains(t, err, "step 2")
	}
	for _, ref := range []string{"", "a AS b", "--platform=x", "a\nRUN evil", "$A"} {
		_, err := steps.Translate(steps.Base{Ref: ref, User: "user"}, nil)
		require.Equal(t, api.CodeInvalid, api.CodeOf(err), ref)
	}
}

// contextOf returns the entries of the context for one COPY. An entry is "dir/", "link -> target",
// "hard => target" or a file.
func contextOf(t *testing.T, source string, upload ...string) ([]string, error) {
	var in, out bytes.Buffer
	w := tar.NewWriter(&in)
	for _, entry := range upload {
		h := &tar.Header{Name: entry}
		if name, target, ok := strings.Cut(entry, " -> "); ok {
			h = &tar.Header{Name: name, Linkname: target, Typeflag: tar.TypeSymlink}
		} else if name, target, ok := strings.Cut(entry, " => "); ok {
			h = &tar.Header{Name: name, Linkname: target, Typeflag: tar.TypeLink}
		}
		require.NoError(t, w.WriteHeader(h))
	}
	require.NoError(t, w.Close())
	all := []steps.Step{{Type: "RUN"}, {Type: "COPY", Args: []string{source, "/"}}}
	if err := steps.WriteContext(&out, all, func(string) (io.ReadCloser, error) { return io.NopCloser(&in), nil }); err != nil {
		return nil, err
	}
	var entries []string
	for r := tar.NewReader(&out); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return entries, nil
		}
		require.NoError(t, err)
		entries = append(entries, strings.TrimSpace(h.Name+" "+h.Linkname))
	}
}

func TestACopyHasOneSourceInTheContext(t *testing.T) {
	for source, c := range map[string]struct{ upload, want []string }{
		"./a/b.txt":  {[]string{"a/", "a/b.txt", "stray"}, []string{"2/b.txt"}},
		"[id].tsx":   {[]string{"[id].tsx"}, []string{"2/[id].tsx"}},
		".":          {[]string{"./", "./a", ".b"}, []string{"2/files", "2/files/a", "2/files/.b"}},
		"*.txt":      {[]string{"a.txt"}, []string{"2/files/a.txt"}},
		"a/**/*.md":  {[]string{"a/b.md", "a/c/d.md"}, []string{"2/files/b.md", "2/files/c/d.md"}},
		"a/[slug]/":  {[]string{"a/[slug]/page"}, []string{"2/files/page"}},
		"src":        {[]string{"src/a", "srcs/b", "src/../c"}, []string{"2/files/a"}},
		"with/links": {[]string{"with/links/s -> ../x", "with/links/h => with/links/a"}, []string{"2/files/s ../x", "2/files/h 2/files/a"}},
	} {
		got, err := contextOf(t, source, c.upload...)
		require.NoError(t, err, source)
		require.Equal(t, c.want, got, source)
	}
	for _, upload := range []string{"other", "a -> b"} {
		_, err := contextOf(t, "a", upload)
		require.Equal(t, api.CodeInvalid, api.CodeOf(err))
		require.ErrorContains(t, err, "step 2 (COPY a)")
	}
}
