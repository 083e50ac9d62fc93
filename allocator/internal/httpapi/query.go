package httpapi

import (
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/routes"
)

const (
	defaultPage = 100
	maxPage     = 1000
)

var cursorPattern = regexp.MustCompile(`^[a-z0-9]{0,64}$`)

// parseQuery refuses what it does not know: a filter with a typing mistake must not select everything.
func parseQuery(route *routes.Route, raw string) (url.Values, error) {
	query, err := url.ParseQuery(raw)
	if err != nil {
		return nil, api.Errorf(api.CodeInvalid, "the query is malformed (%.200v); percent-encode its values", err)
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		switch {
		case slices.Contains(route.Lists, name):
		case !slices.Contains(route.Query, name):
			known := strings.Join(slices.Concat(route.Lists, route.Query), ", ")
			if known == "" {
				known = "none"
			}
			return nil, api.Errorf(api.CodeInvalid, "unknown query parameter %.60q; this route takes %s", name, known)
		case len(query[name]) > 1:
			return nil, api.Errorf(api.CodeInvalid, "the query parameter %s may be given only once", name)
		}
	}
	return query, nil
}

func (r request) labels() (map[string]string, error) {
	labels := map[string]string{}
	for _, label := range r.query["label"] {
		key, value, ok := strings.Cut(label, "=")
		if !ok {
			return nil, api.Errorf(api.CodeInvalid, "label %.60q must be written key=value", label)
		}
		if other, repeated := labels[key]; repeated && other != value {
			return nil, api.Errorf(api.CodeInvalid, "label %.60q has two values, but a lease must match every label", key)
		}
		labels[key] = value
	}
	return labels, api.CheckLabels("label", labels)
}

func (r request) limit() (int, error) {
	if !r.query.Has("limit") {
		return defaultPage, nil
	}
	text := r.query.Get("limit")
	limit, err := strconv.Atoi(text)
	if err != nil || limit < 1 || limit > maxPage {
		return 0, api.Errorf(api.CodeInvalid, "limit must be from 1 to %d, not %.20q", maxPage, text)
	}
	return limit, nil
}

// page returns where a page of ids begins, and its size.
func (r request) page() (after string, limit int, err error) {
	after = r.query.Get("next")
	if !cursorPattern.MatchString(after) {
		return "", 0, api.Errorf(api.CodeInvalid, "next must be the value that the page before gave")
	}
	limit, err = r.limit()
	return after, limit, err
}

func (r request) filter() (filter leases.Filter, err error) {
	if filter.After, filter.Limit, err = r.page(); err != nil {
		return filter, err
	}
	switch order := r.query.Get("order"); order {
	case "", "oldest", "newest":
		filter.NewestFirst = order == "newest"
	default:
		return filter, api.Errorf(api.CodeInvalid, "order must be oldest or newest, not %.20q", order)
	}
	live := []api.State{api.StateRunning, api.StateFailed, api.StatePaused}
	for _, text := range r.query["state"] {
		state := api.State(text)
		if state != api.StateEnded && !slices.Contains(live, state) {
			return filter, api.Errorf(api.CodeInvalid, "state must be one of %v or ended, not %.20q", live, text)
		}
		filter.States = append(filter.States, state)
	}
	if filter.States == nil {
		filter.States = live
	}
	filter.Labels, err = r.labels()
	return filter, err
}

// time returns a parameter of the query, or the zero time if that is missing.
func (r request) time(name string) (time.Time, error) {
	if !r.query.Has(name) {
		return time.Time{}, nil
	}
	at, err := time.Parse(time.RFC3339, r.query.Get(name))
	if err != nil || at.Year() < 1970 || at.Year() > 9000 {
		return at, api.Errorf(api.CodeInvalid, "%s must be a time like 2030-01-31T12:00:00Z, not %.60q", name, r.query.Get(name))
	}
	return at, nil
}
