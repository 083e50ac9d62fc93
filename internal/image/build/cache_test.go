package build_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/store"
)

func TestWhatACacheKeyCovers(t *testing.T) {
	const text = "FROM scratch\nARG A=1\nRUN one\nCOPY src/*.py /app/\nUSER 1\nRUN two\nCMD x\n"
	code, other := regular("src/a.py", "a"), regular("src/notes", "n")
	touched := code.owner(5)
	touched.ModTime = time.Unix(1e9, 0)
	for name, c := range map[string]struct {
		old, new string
		context  []entry
		args     map[string]string
		noCache  bool
		steps    int
	}{
		"nothing":                    {},
		"comments and metadata":      {old: "RUN one", new: "# note\nLABEL a=b\nrun one"},
		"a later setting":            {old: "CMD x", new: "ENV B=1"},
		"the spelling of a source":   {old: "src/*.py", new: "./src/a.p?"},
		"an argument's same value":   {args: map[string]string{"A": "1", "UNUSED": "1", "HTTP_PROXY": "p"}},
		"times, owners, other files": {context: []entry{regular("src/more", "m"), touched}},
		"the last command":           {old: "two", new: "three", steps: 1},
		"the user":                   {old: "USER 1", new: "USER 2", steps: 1},
		"the shell":                  {old: "USER 1", new: "USER 1\nSHELL [\"sh\"]", steps: 1},
		"a variable":                 {old: "USER 1", new: "USER 1\nENV B=1", steps: 1},
		"a file's content":           {context: []entry{regular("src/a.py", "b")}, steps: 2},
		"a file's mode":              {context: []entry{code.mode(0o755)}, steps: 2},
		"a file's name":              {context: []entry{regular("src/b.py", "a")}, steps: 2},
		"another match":              {context: []entry{code, regular("src/b.py", "")}, steps: 2},
		"the destination":            {old: "/app/", new: "/app", steps: 2},
		"the owner":                  {old: "COPY", new: "COPY --chown=1", steps: 2},
		"the mode":                   {old: "COPY", new: "COPY --chmod=600", steps: 2},
		"an argument":                {args: map[string]string{"A": "2"}, steps: 3},
		"no cache":                   {noCache: true, steps: 3},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			first := h.must(t, text, code, other)
			if c.context == nil {
				c.context = []entry{code, other}
			}
			second, err := h.builder().Dockerfile(t.Context(), build.Dockerfile{
				Text: strings.Replace(text, c.old, c.new, 1), Context: h.context(t, c.context...), Args: c.args, NoCache: c.noCache,
			})
			require.NoError(t, err)
			require.Equal(t, c.steps, h.opened)
			require.Equal(t, 3-c.steps, strings.Count(h.log.String(), "---> cached"))
			require.Equal(t, first.Layers[:3-c.steps], second.Layers[:3-c.steps])
		})
	}
}

func TestCollectedStepIsAMiss(t *testing.T) {
	const text = "FROM scratch\nRUN one\nRUN two"
	for keepManifests, misses := range map[bool]int{true: 1, false: 2} {
		h := newHost(t)
		keep := map[string]bool{h.must(t, text).Layers[0].Digest: true}
		for _, digest := range h.cache {
			keep[digest] = keepManifests
		}
		_, err := h.store.Collect(t.Context(), keep, 0)
		require.NoError(t, err)
		_, err = h.must(t, text).Save(t.Context(), h.store)
		require.NoError(t, err)
		require.Equal(t, misses, h.opened)
	}
}

func TestSetupUsesTheBasesShell(t *testing.T) {
	h := newHost(t)
	base := image.Manifest{Shell: []string{"conda", "run"}, Env: []string{"A=1"}, User: "u"}
	for _, commands := range [][]string{{"one"}, {"one", "two"}} {
		m, err := h.builder().Setup(t.Context(), base, commands, false)
		require.NoError(t, err)
		require.Len(t, m.Layers, len(commands))
		require.Len(t, h.ran, 1)
	}
	require.Equal(t, api.Program{Argv: []string{"conda", "run", "two"}, Env: map[string]string{"A": "1"}, Cwd: "/", User: "u", MergeStderr: true}, h.ran[0])
	_, err := h.builder().Setup(t.Context(), base, []string{"one", " "}, false)
	requireRefusal(t, err, 0, "command 2 is empty")
}

func TestLayerLimit(t *testing.T) {
	h := newHost(t)
	var full image.Manifest
	layer := h.context(t, regular("a", "a"))
	for range image.MaxLayers {
		full.Layers = append(full.Layers, *layer)
	}
	h.bases["full"] = full
	_, err := h.try(t, "FROM full\nRUN more")
	requireRefusal(t, err, 2, fmt.Sprint(image.MaxLayers, " layers"))
}

// failing is a sandbox that breaks in the middle of an upload.
type failing struct {
	recorder
	err error
}

func (f *failing) WriteArchive(_ context.Context, _ string, r io.Reader) error {
	io.CopyN(io.Discard, r, 1000)
	return f.err
}

func TestBlame(t *testing.T) {
	h := newHost(t)
	for cause, users := range map[error]bool{
		errors.New("connection reset"):                                 false,
		api.Errorf(api.CodeUnavailable, "the node is lost"):            false,
		api.Errorf(api.CodeLeaseEnded, "drained"):                      false,
		&api.Error{Code: api.CodeSandboxFailed, Fault: api.FaultGuest}: true,
		api.Errorf(api.CodeTooLarge, "the disk is full"):               true,
	} {
		h.boot = func(context.Context, string) (build.Sandbox, error) { return &failing{err: cause}, nil }
		_, err := h.try(t, "FROM scratch\nCOPY a /", regular("a", strings.Repeat("a", 1<<20)))
		_, isUsers := errors.AsType[*build.Error](err)
		require.Equal(t, users, isUsers, err)
		require.Equal(t, !users, errors.Is(err, cause), err)
	}
	lost := &image.Layer{Digest: "sha256:" + strings.Repeat("0", 64)}
	_, err := h.builder().Dockerfile(t.Context(), build.Dockerfile{Text: "FROM scratch\nCOPY a /", Context: lost})
	require.ErrorIs(t, err, store.ErrNotFound)
}
