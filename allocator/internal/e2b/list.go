package e2b

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

const maxPage = 100

func list(c call) (int, any, error) {
	var states []api.State
	for state := range strings.SplitSeq(strings.Join(c.URL.Query()["state"], ","), ",") {
		switch state := api.State(state); state {
		case "":
		case api.StateRunning, api.StatePaused:
			states = append(states, state)
		default:
			return 0, nil, api.Errorf(api.CodeInvalid, "state must be running or paused, not %.20q", state)
		}
	}
	sandboxes, err := matching(c, states)
	if err == nil {
		sandboxes, err = page(c, sandboxes, func(s listed) string { return s.SandboxID })
	}
	return http.StatusOK, sandboxes, err
}

// listRunning is the older route, which has no pages.
func listRunning(c call) (int, any, error) {
	sandboxes, err := matching(c, []api.State{api.StateRunning})
	return http.StatusOK, sandboxes, err
}

// matching returns the sandboxes that the query's filters select. No states stand for both.
func matching(c call, states []api.State) ([]listed, error) {
	query := c.URL.Query()
	labels, err := parseMetadata(query.Get("metadata"))
	if err != nil {
		return nil, err
	}
	labels[markLabel] = marked
	var after time.Time
	if text := query.Get("startedAfter"); text != "" {
		if after, err = time.Parse(time.RFC3339, text); err != nil {
			return nil, api.Errorf(api.CodeInvalid, "startedAfter %.40q is not a time like 2030-01-31T12:00:00Z", text)
		}
	}
	leases, err := c.api.Leases(c.Context(), labels)
	if err != nil {
		return nil, err
	}
	byPool, err := shapes(c.Context(), c.api)
	template, sandboxes := nativeName(query.Get("template")), []listed{}
	for _, lease := range leases {
		lease = withoutMove(lease)
		inState := exists(lease) && (len(states) == 0 || slices.Contains(states, lease.State))
		ofTemplate := template == "" || template == lease.Template || template == lease.Snapshot
		if inState && ofTemplate && !lease.CreatedAt.Before(after) {
			sandboxes = append(sandboxes, listedOf(lease, byPool[lease.Pool]))
		}
	}
	return sandboxes, err
}

// parseMetadata reads a filter. The SDKs escape each key and value, and then write them as a query.
func parseMetadata(filter string) (map[string]string, error) {
	malformed := api.Errorf(api.CodeInvalid, "metadata %.80q must be percent-encoded pairs like a=b&c=d, with each key once", filter)
	pairs, err := url.ParseQuery(filter)
	if err != nil {
		return nil, malformed
	}
	labels := map[string]string{}
	for key, values := range pairs {
		key, badKey := url.PathUnescape(key)
		value, badValue := url.PathUnescape(values[0])
		if badKey != nil || badValue != nil || len(values) > 1 || strings.Contains(key, "=") {
			return nil, malformed
		}
		labels[key] = value
	}
	return labels, nil
}

// page cuts out what the query asks for, by default the newest first. Ids sort by time, so the last
// one of a page is the token of the next, which holds however many have gone meanwhile.
func page[T any](c call, items []T, id func(T) string) ([]T, error) {
	limit, err := c.number("limit", maxPage, 1, maxPage)
	if err != nil {
		return nil, err
	}
	query := c.URL.Query()
	sign, ok := map[string]int{"asc": 1, "desc": -1}[cmp.Or(query.Get("order"), "desc")]
	if !ok {
		return nil, api.Errorf(api.CodeInvalid, "order must be asc or desc, not %.20q", query.Get("order"))
	}
	if last := query.Get("nextToken"); last != "" {
		items = slices.DeleteFunc(items, func(item T) bool { return sign*cmp.Compare(id(item), last) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return sign * cmp.Compare(id(a), id(b)) })
	if int64(len(items)) > limit {
		items = items[:limit]
		c.w.Header().Set("X-Next-Token", id(items[limit-1]))
	}
	return items, nil
}
