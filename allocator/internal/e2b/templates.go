package e2b

import (
	"context"
	"crypto/sha256"
	"errors"
	"math"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// Each tag of an E2B template is a native template: NAME for the default tag, and else NAME:TAG.
const (
	defaultTag = "default"
	maxTags    = 32
)

var tagPattern = regexp.MustCompile(`^[A-Za-z0-9._-]+$`)

func nativeName(name string) string { return strings.TrimSuffix(name, ":"+defaultTag) }

func untagged(name string) string {
	name, _, _ = strings.Cut(name, ":")
	return name
}

func tagged(name string) string {
	if strings.Contains(name, ":") {
		return name
	}
	return name + ":" + defaultTag
}

func tagsOf(names []string) []string {
	tags := make([]string, len(names))
	for i, name := range names {
		_, tags[i], _ = strings.Cut(tagged(name), ":")
	}
	return tags
}

// namesOf returns the native names of a template's tags.
func namesOf(template string, tags []string) (names []string, err error) {
	if len(tags) == 0 || len(tags) > maxTags {
		return nil, api.Errorf(api.CodeInvalid, "give 1 to %d tags, not %d", maxTags, len(tags))
	}
	for _, tag := range tags {
		if !tagPattern.MatchString(tag) || isBuildID(tag) {
			return nil, api.Errorf(api.CodeInvalid, "the tag %.60q must be letters, digits and . _ -, and no UUID", tag)
		}
		name := nativeName(template + ":" + tag)
		if err := api.CheckName("name", name); err != nil {
			return nil, err
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names, nil
}

// versions returns the native templates of all of a template's tags, or not_found if there are none.
func versions(c call, template string) ([]api.Template, error) {
	all, err := c.api.Templates(c.Context(), template)
	all = slices.DeleteFunc(all, func(t api.Template) bool {
		name, tag, _ := strings.Cut(tagged(t.Name), ":")
		return name != template || !tagPattern.MatchString(tag)
	})
	if err == nil && len(all) == 0 {
		err = api.Errorf(api.CodeNotFound, "there is no template %.200q", template)
	}
	return all, err
}

// buildIDOf gives a digest the form of a build's id, which outlasts the build's record.
func buildIDOf(digest string) string {
	return uuid.NewHash(sha256.New(), uuid.Nil, []byte(digest), 8).String()
}

// templateRefs reads E2B's references to templates. Those that name a build need the ledger.
type templateRefs struct{ ledger *ledger.Ledger }

// resolve returns the native reference for NAME, NAME:TAG or NAME:BUILD. The last is pinned to a digest.
func (r templateRefs) resolve(c call, ref string) (string, error) {
	template, id, _ := strings.Cut(ref, ":")
	if !isBuildID(id) {
		return nativeName(ref), nil
	}
	build, err := r.ledger.E2B.Build(c.Context(), c.caller.Tenant, id)
	if err == nil && build.Status == statusReady && untagged(build.Names[0]) == template {
		return build.Names[0] + "@" + build.Digest, nil
	} else if err != nil && !errors.Is(err, ledger.ErrNotFound) {
		return "", err
	}
	records, _, err := r.ledger.Templates.List(c.Context(), c.caller.Tenant, ledger.Page{Prefix: template, Limit: math.MaxInt})
	if err != nil {
		return "", err
	}
	for _, record := range records {
		for _, had := range append(record.Earlier, ledger.Earlier{Digest: record.Digest}) {
			if untagged(record.Name) == template && buildIDOf(had.Digest) == id {
				return record.Name + "@" + had.Digest, nil
			}
		}
	}
	// Harbor takes these words to mean that the build may still be running.
	return "", api.Errorf(api.CodeNotFound, "a finished build %s does not exist for the template %.200q", id, template)
}

// template describes what a reference stands for.
func (r templateRefs) template(c call, ref string) (api.Template, error) {
	ref, err := r.resolve(c, ref)
	if err != nil {
		return api.Template{}, err
	}
	return c.api.Template(c.Context(), ref)
}

func isBuildID(text string) bool {
	return len(text) == len(uuid.Nil.String()) && uuid.Validate(text) == nil
}

// aliasOrTags serves two routes that a ServeMux takes for a conflict.
func aliasOrTags(c call) (int, any, error) {
	switch first, second := c.PathValue("template"), c.PathValue("rest"); {
	case first == "aliases":
		return alias(c, second)
	case second == "tags":
		return listTags(c, first)
	default:
		return 0, nil, noRoute(c.Request)
	}
}

// alias finds a name only once a build of it is ready. So no caller uses a template that is still being
// built, at the price that callers who race all build it.
func alias(c call, name string) (int, any, error) {
	_, err := c.api.Template(c.Context(), nativeName(name))
	if api.CodeOf(err) == api.CodeNotFound && name == untagged(name) {
		_, err = versions(c, name)
	}
	return http.StatusOK, map[string]any{"templateID": untagged(name), "public": false}, err
}

func listTags(c call, template string) (int, any, error) {
	type tag struct {
		Tag       string    `json:"tag"`
		BuildID   string    `json:"buildID"`
		CreatedAt time.Time `json:"createdAt"`
	}
	all, err := versions(c, untagged(template))
	var tags []tag
	for _, t := range all {
		tags = append(tags, tag{tagsOf([]string{t.Name})[0], buildIDOf(t.Digest), t.BuiltAt})
	}
	return http.StatusOK, tags, err
}

func (r templateRefs) assignTags(c call) (int, any, error) {
	var request struct {
		Target string   `json:"target"`
		Tags   []string `json:"tags"`
	}
	if err := c.decode(&request); err != nil {
		return 0, nil, err
	}
	names, err := namesOf(untagged(request.Target), request.Tags)
	if err != nil {
		return 0, nil, err
	}
	target, err := r.template(c, request.Target)
	if err == nil {
		err = pointAt(c.Context(), c.api, target, names)
	}
	return http.StatusCreated, map[string]any{"buildID": buildIDOf(target.Digest), "tags": tagsOf(names)}, err
}

// pointAt gives a template more names.
func pointAt(ctx context.Context, client *api.Client, target api.Template, names []string) error {
	for _, name := range names {
		if _, err := client.BuildTemplate(ctx, api.TemplateRequest{Name: name, From: target.Name + "@" + target.Digest}, nil); err != nil {
			return err
		}
	}
	return nil
}

func removeTags(c call) (int, any, error) {
	var request struct {
		Name string   `json:"name"`
		Tags []string `json:"tags"`
	}
	if err := c.decode(&request); err != nil {
		return 0, nil, err
	}
	names, err := namesOf(request.Name, request.Tags)
	if err == nil {
		_, err = versions(c, request.Name)
	}
	if err == nil {
		err = deleteNames(c, names)
	}
	return http.StatusNoContent, nil, err
}

func deleteNames(c call, names []string) error {
	for _, name := range names {
		if err := c.api.DeleteTemplate(c.Context(), name); err != nil && api.CodeOf(err) != api.CodeNotFound {
			return err
		}
	}
	return nil
}

// deleteTemplate deletes a snapshot, one tag of a template, or all of them.
func deleteTemplate(c call) (int, any, error) {
	ref := c.PathValue("template")
	snapshot, err := c.api.Snapshot(c.Context(), nativeName(ref))
	if api.CodeOf(err) != api.CodeNotFound {
		if err == nil {
			err = c.api.DeleteSnapshot(c.Context(), snapshot.ID)
		}
		return http.StatusNoContent, nil, err
	}
	if ref != untagged(ref) {
		return http.StatusNoContent, nil, c.api.DeleteTemplate(c.Context(), nativeName(ref))
	}
	all, err := versions(c, ref)
	if err != nil {
		return 0, nil, err
	}
	var names []string
	for _, t := range all {
		names = append(names, t.Name)
	}
	return http.StatusNoContent, nil, deleteNames(c, names)
}
