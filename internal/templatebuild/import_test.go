package templatebuild_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/templatebuild"
)

func TestImportBuildsBasesFirstAndGoesOnPastFailures(t *testing.T) {
	var mu sync.Mutex
	var built api.TemplateList
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if r.Method == http.MethodGet {
			httpio.Reply(w, http.StatusOK, built)
			return
		}
		var req api.TemplateRequest
		_ = json.NewDecoder(r.Body).Decode(&req)
		events := json.NewEncoder(w)
		if req.Name == "broken" {
			_ = events.Encode(api.BuildEvent{Log: "first\nlast"})
			_ = events.Encode(api.BuildEvent{Error: api.Errorf(api.CodeTemplateFailed, "step 1 failed")})
			return
		}
		template := api.Template{Name: req.Name, RequestDigest: req.Digest()}
		built.Templates = append(built.Templates, template)
		_ = events.Encode(api.BuildEvent{Template: &template})
	}))
	defer server.Close()
	client, err := api.NewClient(api.Config{Addr: server.URL})
	require.NoError(t, err)

	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("Dockerfile", []byte("ARG BASE=root\nFROM $BASE\nRUN true\n"), 0o600))
	require.NoError(t, os.WriteFile("list", []byte(`{"name": "root", "image": "debian"}
{"name": "child", "dockerfile": "."}
{"name": "root", "image": "debian"}
{"name": "root", "image": "alpine"}
{"name": "broken", "from": "root"}
{"name": "orphan", "from": "broken"}
{"name": "early", "from": "late"}
{"name": "late", "from": "child"}
{"image": "debian"}
`), 0o600))

	for _, want := range [][2]int{{3, 0}, {0, 3}} { // The second run finds the first one's templates.
		var progress strings.Builder
		summary, err := templatebuild.Import(t.Context(), &templatebuild.Builder{Client: client}, "list", 8, &progress)
		require.NoError(t, err)
		var failures []string
		for _, f := range summary.Failures {
			failures = append(failures, f.String())
		}
		require.Equal(t, []string{
			"list:4: root: line 1 has this name for another template",
			"list:5: broken: step 1 failed",
			`list:6: orphan: its base "broken", on line 5, was not built`,
			`list:7: early: its base "late" must come first in the list, not on line 8`,
			`list:9: field "name" is missing or empty`,
		}, failures)
		require.Contains(t, progress.String(), "step 1 failed\n    first\n    last\n")
		summary.Failures = nil
		require.Equal(t, templatebuild.Summary{Lines: 9, Built: want[0], Skipped: want[1], Duplicates: 1, Failed: 5}, *summary)
	}
	for i, name := range []string{"root", "child", "late"} {
		require.Equal(t, name, built.Templates[i].Name)
	}
}
