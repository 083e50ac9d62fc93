package main_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func TestTemplateUsage(t *testing.T) {
	paddock := cliAgainst(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("a call to %s", r.URL) })
	for _, c := range []struct {
		args, says string
		code       int
	}{
		{"template build a", "exactly one", 2},
		{"template build a --image i --file f", "exactly one", 2},
		{"template build a --image i --target t", "for a Dockerfile", 2},
		{"template build a@b --image i", "NAME", 2},
		{"template build a --dockerfile .", "Dockerfile: no such file", 1},
		{"template build a --file .", "is a directory", 1},
		{"template build a --image rootfs:absent", "does not exist", 1},
		{"template import /dev/null", "no template", 1},
		{"template import l --parallel 0", "--parallel", 2},
		{"template prefetch", "--image", 2},
		{"run --image oci:dir true", "template build", 125},
	} {
		output, code := paddock(strings.Fields(c.args)...)
		require.Regexp(t, "^paddock: [[:print:]]+\n$", output, c.args)
		require.Contains(t, output, c.says)
		require.Equal(t, c.code, code, c.args)
	}
}

func TestBuildLogCannotDriveTheTerminal(t *testing.T) {
	paddock := cliAgainst(t, func(w http.ResponseWriter, _ *http.Request) {
		events := json.NewEncoder(w)
		for _, r := range "\x1b[1;31mred\x1b[0m\r\n\n1%\r2%\r\r\n\x1b]0;x\a\u009b\u202eé\tend" {
			_ = events.Encode(api.BuildEvent{Log: string(r)})
		}
		_ = events.Encode(api.BuildEvent{Error: api.Errorf(api.CodeTemplateFailed, "bad\x1b[2J")})
	})
	output, code := paddock("template", "build", "a", "--image", "a")
	require.Equal(t, 1, code)
	require.Equal(t, "red\n\n1%\n2%\n"+`\x1b]0;x\a\u009b\u202eé    end`+"\n"+`paddock: bad\x1b[2J`+"\n", output)
}

func TestImportOfThousandsStopsAtARevokedTokenAndGoesOn(t *testing.T) {
	const total = 3000
	built := make(chan api.Template, total)
	var left atomic.Int64
	paddock := cliAgainst(t, func(w http.ResponseWriter, r *http.Request) {
		var req api.TemplateRequest
		switch {
		case r.Method == http.MethodGet:
			var list api.TemplateList
			for len(built) > 0 {
				list.Templates = append(list.Templates, <-built)
			}
			httpio.Reply(w, http.StatusOK, list)
		case left.Add(-1) < 0 || httpio.Decode(w, r, &req) != nil:
			httpio.Fail(w, api.Errorf(api.CodeUnauthorized, "revoked"))
		default:
			template := api.Template{Name: req.Name, RequestDigest: req.Digest()}
			built <- template
			_ = json.NewEncoder(w).Encode(api.BuildEvent{Template: &template})
		}
	})
	var lines strings.Builder
	for i := range total {
		fmt.Fprintf(&lines, `{"name": "t%d", "from": "t%d"}`+"\n", i+1, (i+1)/2)
	}
	list := filepath.Join(t.TempDir(), "list.jsonl")
	require.NoError(t, os.WriteFile(list, []byte(lines.String()), 0o600))

	left.Store(1000)
	output, code := paddock("template", "import", list, "--parallel", "1")
	require.Equal(t, 1, code)
	require.Regexp(t, `built +1000\nskipped +0\nunfinished +2000\npaddock: revoked; run the same command again`, output)

	left.Store(total)
	output, code = paddock("template", "import", list, "--parallel", "32")
	require.Zero(t, code)
	require.Regexp(t, `built +2000\nskipped +1000\n`, output)
}
