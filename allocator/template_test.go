package allocator_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/store"
)

func TestNamesAreListedInspectedAndDeleted(t *testing.T) {
	a := newWorkshop(t).open(templates.Config{})
	names := []string{"a", "a-b", "a.b", "a/", "a/../b", "a//b", "a/b:1.0", "a:b"}
	for _, name := range names {
		a.build(api.TemplateRequest{Name: name, From: "base", Env: map[string]string{"NAME": name}})
	}
	var listed []string
	for next := ""; ; {
		page := as[api.TemplateList](a.do("GET", "/v1/templates?limit=3&next="+next, ""), 200)
		for _, template := range page.Templates {
			require.Positive(t, template.Size)
			require.NotZero(t, template.BuiltAt)
			listed = append(listed, template.Name)
		}
		if next = page.Next; next == "" {
			break
		}
	}
	require.Equal(t, append(names, "base"), listed)
	some, err := a.api.Templates(t.Context(), "a/")
	require.NoError(t, err)
	require.Len(t, some, 4)
	require.Equal(t, []string{"A=1", "B=2"}, as[api.Template](a.do("GET", "/v1/templates/base", ""), 200).Config.Env)

	other := callerOf(a.withToken(otherToken))
	require.Len(t, as[api.TemplateList](other.do("GET", "/v1/templates", ""), 200).Templates, 1)
	for _, name := range names {
		require.Equal(t, api.CodeNotFound, api.CodeOf(other.api.DeleteTemplate(t.Context(), name)))
		template, err := a.api.Template(t.Context(), name)
		require.NoError(t, err)
		require.Contains(t, template.Config.Env, "NAME="+name)
		require.NoError(t, a.api.DeleteTemplate(t.Context(), name))
	}
	a.do("GET", "/v1/templates/a/b:1.0", "").fails(api.CodeNotFound, `no template "a/b:1.0"`)
}

func TestOnlyANamesOwnDigestsCanBePinned(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	w.addNodeOf(nodeapi.Pool{Name: "other", Tenant: "other"}, "theirs", 1)
	old := a.build(setup("x", "one"))
	running := a.lease(`{"template":"x"}`)
	latest := a.build(setup("x", "two"))
	require.Equal(t, latest.Digest, a.lease(`{"template":"x"}`).TemplateDigest)
	require.Equal(t, old.Digest, a.lease(`{"template":"x@`+old.Digest+`"}`).TemplateDigest)
	require.Equal(t, old.Layers, as[api.Template](a.do("GET", "/v1/templates/x@"+old.Digest, ""), 200).Layers)

	other, foreign := a.withToken(otherToken), "base@"+old.Digest
	other.do("POST", "/v1/leases", `{"template":"`+foreign+`"}`).fails(api.CodeNotFound, "never had")
	other.do("POST", "/v1/templates", `{"name":"x","from":"`+foreign+`"}`).fails(api.CodeNotFound, "never had")
	other.do("GET", "/v1/templates/"+foreign, "").fails(api.CodeNotFound, "never had")

	require.NoError(t, a.api.DeleteTemplate(t.Context(), "x"))
	require.Equal(t, running, a.get(running.ID))
}

func TestTheFirstLeaseOfAnImageBuildsItOnce(t *testing.T) {
	w := newWorkshop(t)
	fronts := []caller{w.open(templates.Config{}), w.open(templates.Config{})}
	reference, layer := w.push("app:latest", "file")
	release := w.hold(layer)
	impatient := `{"image":"` + reference + `","wait_seconds":0}`
	require.True(t, fronts[0].do("POST", "/v1/leases", impatient).fails(api.CodeTemplateBuilding, reference).Retryable)
	eventually(t, func() bool { return w.count(layer) == 1 })
	var replies []<-chan reply
	for i := range 8 {
		replies = append(replies, fronts[i%2].start("POST", "/v1/lease-groups", `{"count":2,"wait_seconds":600,"image":"`+w.hub+`/app"}`))
	}
	release()
	for _, r := range replies {
		require.Equal(t, "image:"+reference, as[api.Group](<-r, 201).Leases[1].Template)
	}
	fronts[1].lease(impatient)
	require.Equal(t, []int{1, 1}, []int{w.count("latest"), w.count(layer)})

	// Deleting the name is how a moved tag is picked up.
	old := fronts[0].lease(impatient)
	w.push("app:latest", "newer")
	require.NoError(t, fronts[0].api.DeleteTemplate(t.Context(), old.Template))
	require.NotEqual(t, old.TemplateDigest, fronts[0].lease(`{"image":"`+reference+`"}`).TemplateDigest)
}

func TestAnImagesFailureIsRememberedBriefly(t *testing.T) {
	w := newWorkshop(t)
	a, b := w.open(templates.Config{RememberFailure: time.Hour}), w.open(templates.Config{RememberFailure: time.Hour})
	request := `{"image":"` + w.hub + `/app:late"}`
	for _, c := range []caller{a, b, a} {
		c.do("POST", "/v1/leases", request).fails(api.CodeTemplateFailed, "no such image")
	}
	require.Equal(t, 1, w.count("late"))
	w.push("app:late", "file")
	w.open(templates.Config{RememberFailure: time.Nanosecond}).lease(request)

	a.do("POST", "/v1/leases", `{"image":"x","template":"base"}`).fails(api.CodeInvalid, "not both")
	a.do("POST", "/v1/leases", `{"image":"oci:/tmp"}`).fails(api.CodeInvalid, "names a path")
	a.do("POST", "/v1/leases", `{"image":"127.0.0.1:1/app"}`).fails(api.CodeForbidden, "not allowed")
}

func TestPrefetchWarmsTheNodeThatThenGetsTheLeases(t *testing.T) {
	w := newWorkshop(t)
	nodes := []*simNode{w.node, w.addNode("n2", 32), w.addNode("n3", 32)}
	a := w.open(templates.Config{})
	reference, layer := w.push("app:1", "file")
	release := w.hold(layer)
	request := api.PrefetchRequest{Templates: []string{"base", "nothing"}, Images: []string{reference}}
	reply, err := a.api.Prefetch(t.Context(), request)
	require.NoError(t, err)
	require.Equal(t, api.Prefetched{Fetching: []string{"base"}, Building: []string{reference}, Unknown: []string{"nothing"}}, reply)
	release()

	for _, name := range []string{"base", "image:" + reference} {
		var holders []*simNode
		eventually(t, func() bool {
			template, err := a.api.Template(t.Context(), name)
			holders = slices.DeleteFunc(slices.Clone(nodes), func(n *simNode) bool { return !n.has(template.Digest) })
			return err == nil && len(holders) > 0
		})
		require.Len(t, holders, 1)
		// A new allocator has the news for certain. Later events and holds do not repeat it.
		b := w.open(templates.Config{})
		b.pool()
		for range 4 {
			require.Equal(t, holders[0].id, b.lease(`{"template":"`+name+`"}`).Node)
		}
	}
	a.do("POST", "/v1/prefetch", `{}`).fails(api.CodeInvalid, "1 to 1000")
	a.do("POST", "/v1/prefetch", `{"pool":"typo","templates":["base"]}`).fails(api.CodeNotFound, "typo")
}

func (w *workshop) stores(digest string) bool {
	r, err := w.store.Get(w.t.Context(), digest)
	if err == nil {
		_ = r.Close()
	}
	return !errors.Is(err, store.ErrNotFound)
}

func (w *workshop) put(content string) string {
	blob, err := w.store.Put(w.t.Context(), bytes.NewReader([]byte(content)))
	require.NoError(w.t, err)
	return blob.Digest
}

func TestCollectionSparesAllThatIsReferredTo(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	eager := w.open(templates.Config{MinAge: time.Nanosecond})
	forgetful := w.open(templates.Config{MinAge: time.Nanosecond, KeepUnused: time.Nanosecond})
	layers := map[string]string{"base": digestOf(tarOf("base")), "step": digestOf(tarOf("step")), "node": w.put("node"), "garbage": w.put("garbage")}
	for i, name := range []string{"earlier", "named", "leased"} {
		reference, layer := w.push("app:1", name)
		layers[name] = layer
		a.build(api.TemplateRequest{Name: fmt.Sprint("x", i/2), Image: reference})
	}
	lease := a.lease(`{"template":"x1"}`)
	require.NoError(t, a.api.DeleteTemplate(t.Context(), "x1"))
	a.failsToBuild(setup("y", "step", "fail"), api.CodeTemplateFailed, "fail")
	w.node.change(func() { w.node.inUse = []string{layers["node"]} })

	collects := func(c caller, names ...string) {
		t.Helper()
		done, err := c.api.Collect(t.Context())
		require.NoError(t, err)
		require.GreaterOrEqual(t, done.Blobs, len(names))
		for name, digest := range layers {
			require.Equal(t, !slices.Contains(names, name), w.stores(digest), name)
		}
		for _, name := range names {
			delete(layers, name)
		}
	}
	collects(a)
	collects(eager, "garbage")
	collects(forgetful, "earlier", "step")
	a.release(lease.ID)
	w.node.change(func() { w.node.inUse = nil })
	collects(eager, "leased", "node")

	a.build(setup("y", "step"))
	require.Equal(t, 2, w.count("step"))
	a.withToken(otherToken).do("POST", "/v1/store/collect", "").fails(api.CodeForbidden, "tenant")
	a.do("POST", "/v1/store/collect", `{"dry_run":true}`).fails(api.CodeInvalid, "dry_run")
}

func TestNothingIsCollectedWhileAReferenceCannotBeRead(t *testing.T) {
	w := newWorkshop(t)
	a, garbage := w.open(templates.Config{MinAge: time.Nanosecond}), w.put("garbage")
	refuses := func(mentions string) {
		t.Helper()
		a.do("POST", "/v1/store/collect", "").fails(api.CodeUnavailable, mentions)
		require.True(t, w.stores(garbage))
	}
	require.NoError(t, w.ledger.Templates.SetDigest(t.Context(), "other", "broken", bigDigest))
	refuses(`template "broken"`)
	require.NoError(t, w.ledger.Templates.Delete(t.Context(), "other", "broken"))
	w.node.stop()
	refuses("node n1")
	w.consul.Stop()
	refuses("Consul")
}

func TestTheElectedAllocatorCollects(t *testing.T) {
	w := newWorkshop(t)
	garbage := w.put("garbage")
	w.open(templates.Config{MinAge: time.Nanosecond, CollectEvery: 20 * time.Millisecond})
	eventually(t, func() bool { return !w.stores(garbage) })
	require.True(t, w.stores(digestOf(tarOf("base"))))
}
