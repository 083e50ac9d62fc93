package allocator_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func TestTemplatesAreBuiltFromEverySource(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	reference, layer := w.push("app:1", "pulled")

	request := api.TemplateRequest{Name: "pulled", Image: reference, Env: map[string]string{"PATH": "/bin", "X": "1"}, User: "root"}
	pulled := a.build(request)
	require.Equal(t, api.ImageConfig{Env: []string{"PATH=/bin", "X=1"}, User: "root", WorkDir: "/app"}, pulled.Config)
	require.Equal(t, []api.Layer{{Digest: layer, Size: pulled.Size}}, pulled.Layers)
	require.Equal(t, []string{"image " + reference, request.Digest()}, []string{pulled.Source, pulled.RequestDigest})
	require.Equal(t, pulled, as[api.Template](a.do("GET", "/v1/templates/pulled", ""), 200))

	open := func(context.Context) (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(tarOf("up"))), nil }
	for _, first := range []bool{true, false} {
		_, uploaded, err := a.api.EnsureLayer(t.Context(), digestOf(tarOf("up")), open)
		require.NoError(t, err)
		require.Equal(t, first, uploaded)
	}
	upload := api.Upload{Layers: []string{layer, digestOf(tarOf("up"))}, Config: api.ImageConfig{Cmd: []string{"run"}}}
	require.Equal(t, upload.Config, a.build(api.TemplateRequest{Name: "uploaded", Upload: &upload}).Config)

	var log strings.Builder
	file := api.Dockerfile{Text: "ARG BASE\nFROM $BASE AS first\nRUN one\nFROM first\nRUN two\n", Target: "first"}
	for _, base := range []string{"pulled", reference} {
		file.Args = map[string]string{"BASE": base}
		made, err := a.api.BuildTemplate(t.Context(), api.TemplateRequest{Name: "made", Dockerfile: &file, Setup: []string{"three"}}, &log)
		require.NoError(t, err)
		require.Equal(t, []string{layer, digestOf(tarOf("one")), digestOf(tarOf("three"))},
			[]string{made.Layers[0].Digest, made.Layers[1].Digest, made.Layers[2].Digest})
		require.Equal(t, made.Digest, a.lease(`{"template":"made"}`).TemplateDigest)
	}
	require.Contains(t, log.String(), "é ran one\n")
	require.Zero(t, w.count("two"))
	require.Equal(t, 1, w.count(layer))
	require.Len(t, a.list(""), 2, "builds release their leases")
}

func TestStepsAreCachedForOneTenant(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	a.build(setup("x", "one", "two"))
	a.build(setup("y", "one", "three"))
	require.Equal(t, 1, w.count("one"))
	callerOf(a.withToken(otherToken)).build(setup("x", "one"))
	require.Equal(t, 2, w.count("one"))
	again := setup("x", "one")
	again.NoCache = true
	a.build(again)
	require.Equal(t, 3, w.count("one"))
}

func TestTwentyCallersOnTwoAllocatorsCauseOneBuild(t *testing.T) {
	for _, last := range []string{"pass", "fail"} {
		t.Run(last, func(t *testing.T) {
			w := newWorkshop(t)
			fronts := []caller{w.openWithPool(templates.Config{}), w.openWithPool(templates.Config{})}
			release := w.hold("slow")
			var builds []<-chan built
			for i := range 20 {
				request := setup(fmt.Sprint("name", i%3), "slow", last)
				request.NoCache = true
				builds = append(builds, fronts[i%2].startBuild(t.Context(), request, []string{"ran slow", "Another allocator"}[i%2]))
			}
			fronts[0].do("POST", "/v1/leases", `{"template":"name0"}`).fails(api.CodeNotFound, "name0")
			release()
			for i, done := range builds {
				if result := <-done; last == "fail" {
					require.Equal(t, api.CodeTemplateFailed, api.CodeOf(result.err))
				} else {
					require.NoError(t, result.err)
					require.Equal(t, fmt.Sprint("name", i%3), result.Name)
					require.Len(t, result.Layers, 3)
				}
			}
			require.Equal(t, []int{1, 1}, []int{w.count("slow"), w.count(last)})
		})
	}
}

func TestABuildLastsAsLongAsSomebodyWaits(t *testing.T) {
	w := newWorkshop(t)
	config := templates.Config{AbandonAfter: time.Nanosecond, LeaseTTL: 200 * time.Millisecond}
	a, b := w.openWithPool(config), w.openWithPool(config)
	release := w.hold("slow")
	first, hangUp := context.WithCancel(t.Context())
	gone := a.startBuild(first, setup("gone", "slow"), "ran slow")
	stays := b.startBuild(t.Context(), setup("stays", "slow"), "Another allocator")
	hangUp()
	require.ErrorIs(t, (<-gone).err, context.Canceled)
	renewals := w.count("renew")
	eventually(t, func() bool { return w.count("renew") > renewals+3 })
	release()
	require.NoError(t, (<-stays).err)
	require.Equal(t, 1, w.count("slow"))
	a.do("GET", "/v1/templates/gone", "").fails(api.CodeNotFound, "gone")

	w.hold("endless")
	alone, hangUp := context.WithCancel(t.Context())
	a.startBuild(alone, setup("alone", "endless"), "ran endless")
	require.Len(t, a.list("label="+templates.BuildLabel+"=alone"), 1)
	hangUp()
	eventually(t, func() bool { return w.node.free() == w.node.slots })
}

func TestAnotherAllocatorTakesABuildOver(t *testing.T) {
	w := newWorkshop(t)
	a, b := w.openWithPool(templates.Config{}), w.openWithPool(templates.Config{})
	release := w.hold("slow")
	first := a.startBuild(t.Context(), setup("x", "one", "slow"), "ran slow")
	second := b.startBuild(t.Context(), setup("x", "one", "slow"), "Another allocator")
	a.Close()
	require.Equal(t, api.CodeUnavailable, api.CodeOf((<-first).err))
	release()
	require.NoError(t, (<-second).err)
	require.Equal(t, 1, w.count("one"))
	require.Equal(t, w.node.slots, w.node.free())
}

func TestBuildsTakeTurnsButPullsPassThem(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{Parallel: 1})
	release := w.hold("slow")
	first := a.startBuild(t.Context(), setup("x", "slow"), "ran slow")
	second := a.startBuild(t.Context(), setup("y", "next"), "Waiting for one of the 1 builds")
	reference, _ := w.push("app:1", "file")
	a.lease(`{"image":"` + reference + `"}`)
	require.Zero(t, w.count("next"))
	release()
	require.NoError(t, (<-first).err)
	require.NoError(t, (<-second).err)
}

func TestEachFailureHasItsMessageAndLeavesTheNameAlone(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	before := a.build(setup("x", "one"))
	w.push("app:1", "file")
	dockerfile := func(text string) api.TemplateRequest {
		return api.TemplateRequest{Name: "x", Dockerfile: &api.Dockerfile{Text: text}}
	}
	a.failsToBuild(api.TemplateRequest{Name: "x", Image: w.hub + "/app:2"}, api.CodeTemplateFailed, "no such image")
	a.failsToBuild(api.TemplateRequest{Name: "x", Image: w.hub + "/private/app"}, api.CodeTemplateFailed, "refused access")
	a.failsToBuild(dockerfile("FROM 127.0.0.1:1/app"), api.CodeForbidden, "not allowed")
	a.failsToBuild(dockerfile("FROM base\n\nRUN fail"), api.CodeTemplateFailed, "line 3")
	a.failsToBuild(setup("x", "fill-disk"), api.CodeTemplateFailed, "disk is full")

	w.hold("slow")
	hasty := w.openWithPool(templates.Config{BuildTimeout: 50 * time.Millisecond})
	hasty.failsToBuild(setup("x", "slow"), api.CodeTemplateFailed, "longer than the 50ms")

	w.node.change(func() {
		w.node.intercept = func(step string, out http.ResponseWriter, r *http.Request, next http.Handler) {
			if step == "ready" {
				httpio.Fail(out, api.Errorf(api.CodeTemplateFailed, "it was not ready after 1s"))
				return
			}
			next.ServeHTTP(out, r)
		}
	})
	a.failsToBuild(api.TemplateRequest{Name: "x", From: "base", Start: "serve", Ready: "false"}, api.CodeTemplateFailed, "not ready")
	require.Equal(t, before, as[api.Template](a.do("GET", "/v1/templates/x", ""), 200))
	eventually(t, func() bool { return w.node.free() == w.node.slots })
}

func TestAStartCommandIsProvedAndInherited(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	server := a.build(api.TemplateRequest{Name: "server", From: "base", Start: "serve", Ready: "check", ReadyTimeoutSeconds: 5})
	child := a.build(api.TemplateRequest{Name: "child", From: "server", Setup: []string{"one"}, Ready: "other"})
	require.Equal(t, []any{"serve", "other", 5}, []any{child.Start, child.Ready, child.ReadyTimeoutSeconds})
	leases := a.list("state=ended")
	require.Len(t, leases, 3)
	require.Equal(t, server.Digest, leases[0].TemplateDigest)
	require.NotEqual(t, server.Digest, leases[1].TemplateDigest, "a step does not run the start command")
	require.Equal(t, child.Digest, leases[2].TemplateDigest)
}

func TestASpoiledStepIsRunAgainAndNeverCached(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	for _, command := range []string{"disturbed-once", "lost-once"} {
		a.build(setup("x", "one", command))
		require.Equal(t, []int{1, 2}, []int{w.count("one"), w.count(command)})
	}
	for _, command := range []string{"disturbed", "disturbed-late", "disturbed-and-full"} {
		for round := 1; round <= 2; round++ {
			a.failsToBuild(setup("y", command), api.CodeUnavailable, api.DisturbedNodeOutOfDisk)
			require.Equal(t, 3*round, w.count(command))
		}
	}
}

func TestRefusalsComeBeforeTheStream(t *testing.T) {
	w := newWorkshop(t)
	a := w.open(templates.Config{})
	missing := digestOf(nil)
	for _, c := range []struct {
		fields   string
		code     api.Code
		mentions string
	}{
		{`"name":"-x","from":"base"`, api.CodeInvalid, "name"},
		{`"name":"x"`, api.CodeInvalid, "exactly one"},
		{`"name":"x","from":"base","image":"y"`, api.CodeInvalid, "exactly one"},
		{`"name":"x","from":"base","workdir":"app"`, api.CodeInvalid, "workdir"},
		{`"name":"x","from":"base","setup":[" "]`, api.CodeInvalid, "setup"},
		{`"name":"x","from":"base","ready_timeout_seconds":-1`, api.CodeInvalid, "ready_timeout_seconds"},
		{`"name":"x","from":"nothing"`, api.CodeNotFound, "nothing"},
		{`"name":"x","image":"rootfs:/tmp"`, api.CodeInvalid, "names a path"},
		{`"name":"x","image":"127.0.0.1:1/app"`, api.CodeForbidden, "not allowed"},
		{`"name":"x","upload":{"layers":["../x"]}`, api.CodeInvalid, "upload.layers"},
		{`"name":"x","upload":{"layers":["` + missing + `"]}`, api.CodeNotFound, missing},
		{`"name":"x","upload":{"layers":["` + digestOf(tarOf("base")) + `"],"config":{"env":["X"]}}`, api.CodeInvalid, "NAME=value"},
		{`"name":"x","dockerfile":{"text":"FROM base\nFROB x"}`, api.CodeInvalid, "line 2"},
		{`"name":"x","dockerfile":{"text":"FROM base","context":"` + missing + `"}`, api.CodeNotFound, missing},
		{`"name":"x","from":"base","setup":["one"]`, api.CodeUnsatisfiable, "--build-pool"},
		{`"name":"x","from":"base","start":"serve"`, api.CodeUnsatisfiable, "--build-pool"},
	} {
		a.do("POST", "/v1/templates", "{"+c.fields+"}").fails(c.code, c.mentions)
	}
	a.failsToBuild(api.TemplateRequest{Name: "x", Dockerfile: &api.Dockerfile{Text: "FROM base\nRUN one"}}, api.CodeUnsatisfiable, "--build-pool")
	a.build(api.TemplateRequest{Name: "x", Dockerfile: &api.Dockerfile{Text: "FROM base\nENV C=3"}})

	const step = `{"name":"x","from":"base","setup":["one"]}`
	w.addAllocator(allocator.Config{}).do("POST", "/v1/templates", step).fails(api.CodeUnsatisfiable, "--store")
	w.openWithPool(templates.Config{BuildPool: "typo"}).do("POST", "/v1/templates", step).fails(api.CodeUnsatisfiable, "typo")
	w.node.change(func() { w.node.secrets = true })
	w.openWithPool(templates.Config{}).do("POST", "/v1/templates", step).fails(api.CodeUnsatisfiable, "has secrets")
	require.Zero(t, w.count("one"))
}

func TestBadLayersAreRefused(t *testing.T) {
	a := newWorkshop(t).open(templates.Config{})
	escape := tarOf("../outside")
	a.do("PUT", "/v1/layers/"+digestOf(escape), string(escape)).fails(api.CodeInvalid, "outside")
	a.do("GET", "/v1/layers/"+digestOf(escape), "").fails(api.CodeNotFound, "upload it")
	a.do("PUT", "/v1/layers/"+digestOf(nil), "not a tar").fails(api.CodeInvalid, "tar")
	a.do("PUT", "/v1/layers/"+digestOf(nil), string(tarOf("x"))).fails(api.CodeInvalid, digestOf(tarOf("x")))
	a.do("GET", "/v1/layers/sha256:1", "").fails(api.CodeInvalid, "64")
}
