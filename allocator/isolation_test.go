package allocator_test

import (
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/routes"
)

// A try is a call by one tenant that names what another has. Words in braces stand for those things.
type try struct {
	status      int
	query, body string
}

// tries has every route but those under one lease, which a stranger must never find, and those for an admin.
var tries = map[string][]try{
	"GET /healthz":         {{status: 200}},
	"GET /metrics":         {{status: 200}},
	"GET /v1/openapi.yaml": {{status: 200}},
	"GET /v1/pools":        {{status: 200}},
	"GET /v1/nodes":        {{status: 200}},
	"GET /v1/activity":     {{status: 200}},
	"GET /v1/tenant":       {{status: 200}},
	"GET /v1/usage":        {{status: 403, query: "?tenant={tenant}"}, {status: 403, query: "?tenant=*"}, {status: 400, query: "?by=colour"}},

	"POST /v1/templates": {
		{status: 404, body: `{"name":"x","from":"{name}"}`},
		{status: 404, body: `{"name":"x","from":"base@{manifest}"}`},
		{status: 404, body: `{"name":"x","upload":{"layers":["{digest}"]}}`},
		{status: 404, body: `{"name":"x","upload":{"layers":["{loose}"]}}`},
		{status: 404, body: `{"name":"x","dockerfile":{"text":"FROM base","context":"{digest}"}}`},
	},
	"GET /v1/templates":           {{status: 200}, {status: 200, query: "?prefix={name}"}},
	"GET /v1/templates/{name}":    {{status: 404}, {status: 404, query: "@{manifest}"}},
	"DELETE /v1/templates/{name}": {{status: 404}},
	"GET /v1/layers/{digest}":     {{status: 404}},
	"PUT /v1/layers/{digest}":     {{status: 400, body: string(tarOf("mine"))}},
	"POST /v1/prefetch":           {{status: 202, body: `{"templates":["{name}","base@{manifest}"]}`}, {status: 404, body: `{"templates":["base"],"pool":"{tenant}"}`}},

	"POST /v1/leases": {
		{status: 404, body: `{"pool":"{tenant}"}`},
		{status: 404, body: `{"template":"{name}"}`},
		{status: 404, body: `{"template":"base@{manifest}"}`},
		{status: 404, body: `{"snapshot":"{snapshot}"}`},
		{status: 404, body: `{"snapshot":"{name}"}`},
		{status: 404, body: `{"volumes":[{"name":"{volume}","path":"/v","read_only":true}]}`},
		{status: 422, body: `{"needs":{"vcpus":99}}`},
	},
	"POST /v1/lease-groups": {{status: 404, body: `{"count":2,"pool":"{tenant}"}`}, {status: 404, body: `{"count":2,"snapshot":"{snapshot}"}`}},
	"GET /v1/leases":        {{status: 200}, {status: 200, query: "?label=k={name}&state=running&state=ended"}},
	"DELETE /v1/leases":     {{status: 204, query: "?label=k={name}"}},

	"GET /v1/snapshots":               {{status: 200}, {status: 200, query: "?lease={id}"}},
	"GET /v1/snapshots/{snapshot}":    {{status: 404}},
	"DELETE /v1/snapshots/{snapshot}": {{status: 204}},
	"POST /v1/volumes":                {{status: 201, body: `{"name":"{volume}"}`}},
	"GET /v1/volumes":                 {{status: 200}},
	"GET /v1/volumes/{volume}":        {{status: 404}},
	"DELETE /v1/volumes/{volume}":     {{status: 204}},

	"POST /v1/leases/{id}/annotations": {{status: 404, body: `{"reward":1}`}},
	"POST /v1/leases/{id}/fork":        {{status: 404, body: `{"count":1}`}},

	// E2B
	"POST /sandboxes":    {{status: 404, body: `{"templateID":"{name}"}`}, {status: 404, body: `{"templateID":"{name}:{build}"}`}},
	"POST /v2/sandboxes": {{status: 404, body: `{"templateID":"{snapshot}"}`}, {status: 404, body: `{"templateID":"base","metadata":{"paddock.pool":"{tenant}"}}`}},
	"GET /sandboxes":     {{status: 200}},
	"GET /v2/sandboxes":  {{status: 200}},
	"GET /snapshots":     {{status: 200}},

	"POST /v3/templates":                              {{status: 202, body: `{"name":"{name}"}`}},
	"GET /templates/{template}/files/{hash}":          {{status: 201}},
	"POST /v2/templates/{template}/builds/{build}":    {{status: 404, body: `{"fromTemplate":"base"}`}},
	"GET /templates/{template}/builds/{build}/status": {{status: 404}},
	"GET /templates/{template}/{rest}":                {{status: 404}},
	"POST /templates/tags":                            {{status: 404, body: `{"target":"{name}","tags":["t"]}`}},
	"DELETE /templates/tags":                          {{status: 404, body: `{"name":"{name}","tags":["default"]}`}},
	"DELETE /templates/{template}":                    {{status: 404}},

	"POST /volumes":            {{status: 201, body: `{"name":"{volume}"}`}},
	"GET /volumes":             {{status: 200}},
	"GET /volumes/{volume}":    {{status: 404}},
	"DELETE /volumes/{volume}": {{status: 404}},
}

var placeholder = regexp.MustCompile(`\{[a-z]+\}`)

// things are the values of the placeholders.
type things map[string]string

func (th things) fill(t *testing.T, text string) string {
	return placeholder.ReplaceAllStringFunc(text, func(word string) string {
		require.Contains(t, th, word, "give the test something of this kind to name")
		return th[word]
	})
}

func newThings(own things) things {
	th := things{"{rest}": "tags", "{template}": own["{name}"]}
	for _, inLease := range []string{"{exec}", "{session}", "{port}", "{path}", "{watch}", "{process}"} {
		th[inLease] = "1"
	}
	maps.Copy(th, own)
	return th
}

func TestEveryRouteKeepsTenantsApartAndHoldsToItsScope(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	f, e2bFront := w.withFronts(a)
	n := w.addTenant(a, "theirpool", api.Quota{}, 2)
	w.addTenant(a, "rival", api.Quota{}, 2)
	token := a.newToken("theirpool")
	owner, hash := a.with(token), strings.Repeat("c", 64)
	asOwner := f.withToken(token.Secret)
	built := owner.build(setup("theirname", "theirstep"))
	link := as[struct{ URL string }](asOwner.do("GET", "/templates/theirname/files/"+hash, ""), 201).URL
	require.Equal(t, 200, f.bare("PUT", strings.TrimPrefix(link, f.url), string(tarOf("copied"))).status)
	own := things{
		"{id}":       as[struct{ SandboxID string }](asOwner.do("POST", "/sandboxes", `{"templateID":"base","timeout":3600,"metadata":{"k":"theirname"}}`), 201).SandboxID,
		"{build}":    as[struct{ BuildID string }](asOwner.do("POST", "/v3/templates", `{"name":"theirname"}`), 202).BuildID,
		"{volume}":   as[api.Volume](owner.do("POST", "/v1/volumes", `{"name":"theirvolume"}`), 201).Name,
		"{snapshot}": w.addSnapshot("theirpool", "theirname", 1),
		"{loose}":    owner.putLayer("theirs"),
		"{name}":     built.Name, "{manifest}": built.Digest, "{digest}": built.Layers[1].Digest,
		"{tenant}": "theirpool", "{token}": token.ID, "{hash}": hash,
	}
	theirs, nobodys := newThings(own), newThings(things{
		"{id}": api.NewID(), "{build}": uuid.NewString(), "{volume}": "novolume", "{snapshot}": api.NewID(),
		"{loose}": digestOf([]byte("1")), "{name}": "noname", "{manifest}": digestOf([]byte("2")), "{digest}": digestOf([]byte("3")),
		"{tenant}": "nopool", "{token}": api.NewID(), "{hash}": strings.Repeat("d", 64),
	})
	n.change(func() {
		n.guest = func(_ http.ResponseWriter, r *http.Request) { t.Errorf("%s %s reached the sandbox", r.Method, r.URL) }
	})
	view := func() (all string) {
		for _, path := range []string{"leases", "snapshots", "volumes", "templates", "tenant", "layers/{loose}"} {
			all += owner.do("GET", "/v1/"+theirs.fill(t, path), "").body
		}
		return all
	}
	before := view()

	scopes := map[string]api.Scope{}
	for _, route := range routes.All {
		scopes[strings.Replace(route.Method, routes.AnyMethod, "GET", 1)+" "+route.Path] = api.Scope(route.Scope)
	}
	for _, route := range e2bFront.Routes() {
		scopes[route.Pattern] = route.Scope
	}
	require.Subset(t, slices.Collect(maps.Keys(scopes)), slices.Collect(maps.Keys(tries)))
	lacking := map[api.Scope]string{
		api.ScopeLeases:    a.newToken("theirpool", api.ScopeTemplates).Secret,
		api.ScopeTemplates: a.newToken("theirpool", api.ScopeLeases).Secret,
		api.ScopeAdmin:     a.newToken(api.DefaultTenant).Secret,
	}
	rival := f.withToken(a.newToken("rival").Secret)
	for route, scope := range scopes {
		method, path, _ := strings.Cut(route, " ")
		all := tries[route]
		switch {
		case scope == api.ScopeAdmin:
			all = []try{{status: 403}}
		case all == nil && (strings.HasPrefix(path, "/v1/leases/{id}") || strings.Contains(path, "/sandboxes/{id}")):
			all = []try{{status: 404}}
		}
		require.NotEmpty(t, all, "say in tries what %s gives to a stranger", route)
		if scope != "" {
			assert.Equal(t, 401, f.bare(method, theirs.fill(t, path), "").status, route)
		}
		if secret := lacking[scope]; secret != "" {
			r := f.withToken(secret).do(method, theirs.fill(t, path), "")
			assert.Equal(t, 403, r.status, route)
			assert.Contains(t, r.body, "scope "+string(scope), route)
		} else if method != "GET" && route != "DELETE /templates/{template}" {
			t.Errorf("%s changes something, and every token may call it", route)
		}
		for _, try := range all {
			call := func(th things) reply {
				r := rival.do(method, th.fill(t, path+try.query), th.fill(t, try.body))
				rival.do("DELETE", th.fill(t, "/v1/volumes/{volume}"), "") // in case it has made its own
				return r
			}
			got, usual := call(theirs), call(nobodys)
			assert.Equal(t, []int{try.status, try.status}, []int{got.status, usual.status}, "%s %v: %s", route, try, got.body)
			sent := theirs.fill(t, path+try.query+try.body)
			for word, value := range own {
				if strings.Contains(sent, value) {
					got.body = strings.ReplaceAll(got.body, value, nobodys[word])
				}
				assert.NotContains(t, got.body, value, route)
			}
			// These have times, counters or random ids.
			if made := try.status == 201 || try.status == 202; !made && path != "/metrics" && path != "/v1/activity" {
				assert.Equal(t, usual.body, got.body, "%s tells what exists from what does not", route)
			}
			assert.NotContains(t, got.body, `"present":true`)
		}
	}
	require.Equal(t, 403, f.withToken(lacking[api.ScopeTemplates]).do("DELETE", "/templates/base", "").status)
	require.Equal(t, 403, f.withToken(lacking[api.ScopeLeases]).do("DELETE", theirs.fill(t, "/templates/{snapshot}"), "").status)
	require.Equal(t, before, view())

	a.do("GET", theirs.fill(t, "/v1/leases/{id}"), "").fails(api.CodeNotFound, "")
	require.Contains(t, a.do("GET", "/metrics", "").body, `pool="theirpool"`)
	require.Contains(t, rival.do("GET", "/metrics", "").body, `pool="rival"`)
	require.NotContains(t, f.bare("GET", "/metrics", "").body, `pool=`)
	require.NotEqual(t, owner.withKey("k").lease(``).ID, rival.withKey("k").lease(``).ID)
}

func TestBuildsShareNothingBetweenTenants(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	w.addTenant(a, "rival", api.Quota{}, 1)
	rival := a.with(a.newToken("rival"))

	reference, layer := w.push("app:1", "public")
	for i, c := range []caller{a, rival} {
		c.build(setup("x", "step"))
		c.build(setup("y", "step"))
		c.build(api.TemplateRequest{Name: "pulled", Image: reference})
		c.build(api.TemplateRequest{Name: "again", Dockerfile: &api.Dockerfile{Text: "FROM " + reference}})
		require.Equal(t, []int{i + 1, i + 1}, []int{w.count("step"), w.count(layer)}, "each is done once for each tenant")
	}

	// An image whose configuration names a layer that only another tenant has.
	private := a.putLayer("private")
	ref, err := name.ParseReference(reference)
	require.NoError(t, err)
	img, err := remote.Image(ref)
	require.NoError(t, err)
	config, err := img.ConfigFile()
	require.NoError(t, err)
	config.RootFS.DiffIDs[0], err = v1.NewHash(private)
	require.NoError(t, err)
	raw, err := mutate.ConfigFile(img, config)
	require.NoError(t, err)
	require.NoError(t, remote.Write(ref.Context().Tag("claims"), sameLayers{raw, img}))
	rival.failsToBuild(api.TemplateRequest{Name: "z", Image: w.hub + "/app:claims"}, api.CodeTemplateFailed, "was promised")
	rival.do("GET", "/v1/layers/"+private, "").fails(api.CodeNotFound, "")
	require.Equal(t, private, rival.putLayer("private"))
	as[api.Layer](rival.do("GET", "/v1/layers/"+private, ""), 200)
}

// sameLayers is an image with the layers of another, whatever its configuration says.
type sameLayers struct {
	v1.Image
	from v1.Image
}

func (s sameLayers) Layers() ([]v1.Layer, error) { return s.from.Layers() }
