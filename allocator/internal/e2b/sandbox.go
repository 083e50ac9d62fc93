package e2b

import (
	"context"
	"net/http"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/api"
)

var errDiskOnly = unsupported("keeping a sandbox's disk without its memory", "leave that option out, and both are kept")

// find returns the lease of a sandbox, in any state.
func find(ctx context.Context, client *api.Client, id string) (api.Lease, error) {
	lease, err := client.Lease(ctx, id)
	if code := api.CodeOf(err); code == api.CodeNotFound || code == api.CodeInvalid || err == nil && lease.Labels[markLabel] == "" {
		return api.Lease{}, api.Errorf(api.CodeNotFound, "the sandbox %.80q was not found", id)
	}
	return unmoved(lease), err
}

// unmoved shows a moving lease as running, since the next call finds it so.
func unmoved(lease api.Lease) api.Lease {
	if lease.Moving() {
		lease.State, lease.Reason, lease.Detail = api.StateRunning, "", ""
	}
	return lease
}

// exists reports whether E2B has a state for the lease. A failed one is gone, since no E2B client can reset it.
func exists(lease api.Lease) bool {
	return lease.State == api.StateRunning || lease.State == api.StatePaused
}

// sandbox returns the lease that the path names, if it runs or is paused.
func (c call) sandbox() (api.Lease, error) {
	lease, err := find(c.Context(), c.api, c.PathValue("id"))
	if err == nil && !exists(lease) {
		err = lease.Err()
	}
	return lease, err
}

// decodeFor reads the body, and returns the sandbox that it is for.
func (c call) decodeFor(into any) (api.Lease, error) {
	if err := c.decode(into); err != nil {
		return api.Lease{}, err
	}
	return c.sandbox()
}

func (f *Front) info(c call) (int, any, error) {
	lease, err := c.sandbox()
	if err != nil {
		return 0, nil, err
	}
	byPool, err := shapes(c.Context(), c.api)
	return http.StatusOK, f.detailOf(c.caller, lease, byPool[lease.Pool]), err
}

// kill also frees the slot of a sandbox that has failed.
func kill(c call) (int, any, error) {
	lease, err := find(c.Context(), c.api, c.PathValue("id"))
	if err != nil {
		return 0, nil, err
	}
	if lease.State == api.StateEnded {
		return 0, nil, lease.Err()
	}
	return http.StatusNoContent, nil, c.api.Release(c.Context(), lease.ID)
}

func setTimeout(c call) (int, any, error) {
	var request struct {
		Timeout *int64 `json:"timeout"`
	}
	lease, err := c.decodeFor(&request)
	if err != nil {
		return 0, nil, err
	}
	if request.Timeout == nil {
		return 0, nil, api.Errorf(api.CodeInvalid, "timeout is required")
	}
	timeout, err := seconds("timeout", request.Timeout, 0)
	if err == nil {
		_, err = c.api.Renew(c.Context(), lease.ID, api.RenewRequest{TTLSeconds: api.Seconds(timeout)})
	}
	return http.StatusNoContent, nil, err
}

func refresh(c call) (int, any, error) {
	var request struct {
		Duration *int64 `json:"duration"`
	}
	lease, err := c.decodeFor(&request)
	if err != nil {
		return 0, nil, err
	}
	timeout, err := seconds("duration", request.Duration, shortTimeout)
	if err == nil {
		err = extend(c.Context(), c.api, lease, timeout)
	}
	return http.StatusNoContent, nil, err
}

// extend moves a sandbox's end to timeout from now, unless it is later already.
func extend(ctx context.Context, client *api.Client, lease api.Lease, timeout time.Duration) error {
	if time.Until(lease.ExpiresAt) >= timeout {
		return nil
	}
	_, err := client.Renew(ctx, lease.ID, api.RenewRequest{TTLSeconds: api.Seconds(timeout)})
	return err
}

func (f *Front) connect(c call) (int, any, error) {
	var request struct {
		Timeout *int64 `json:"timeout"`
		Memory  *bool  `json:"memory"`
	}
	lease, err := c.decodeFor(&request)
	if err != nil {
		return 0, nil, err
	}
	timeout, err := seconds("timeout", request.Timeout, defaultTimeout)
	if err != nil {
		return 0, nil, err
	}
	if lease.State == api.StateRunning {
		// A conflict says that it has paused since it was read.
		if err := extend(c.Context(), c.api, lease, timeout); api.CodeOf(err) != api.CodeConflict {
			return http.StatusOK, f.opened(c.caller, lease), err
		}
	}
	if isFalse(request.Memory) {
		return 0, nil, errDiskOnly
	}
	return http.StatusCreated, f.opened(c.caller, lease), wake(c.Context(), c.api, lease, timeout)
}

// resume is the route that connect has replaced.
func (f *Front) resume(c call) (int, any, error) {
	status, body, err := f.connect(c)
	if err == nil && status == http.StatusOK {
		err = api.Errorf(api.CodeConflict, "the sandbox is running already")
	}
	return status, body, err
}

// wake resumes a paused sandbox, and gives it a timeout.
func wake(ctx context.Context, client *api.Client, lease api.Lease, timeout time.Duration) error {
	wait, err := waitOf(lease.Labels)
	if err != nil {
		return err
	}
	// It resumes with its last timeout, which may be so short that it pauses again before the renewal.
	for range 3 {
		var resumed api.Lease
		resumed, err = client.Resume(ctx, lease.ID, api.ResumeRequest{WaitSeconds: wait})
		if err == nil {
			_, err = client.Renew(ctx, lease.ID, api.RenewRequest{TTLSeconds: api.Seconds(timeout)})
			envd.Restored(ctx, client, resumed)
		}
		if api.CodeOf(err) != api.CodeConflict {
			break
		}
	}
	return err
}

func pause(c call) (int, any, error) {
	var request struct {
		Memory *bool `json:"memory"`
		// A sandbox that has failed is never paused.
		RequireHealthyGuest bool `json:"requireHealthyGuest"`
	}
	lease, err := c.decodeFor(&request)
	switch {
	case err != nil:
	case lease.State == api.StatePaused:
		err = api.Errorf(api.CodeConflict, "the sandbox is paused already")
	case isFalse(request.Memory):
		err = errDiskOnly
	default:
		_, err = c.api.Pause(c.Context(), lease.ID, api.PauseRequest{})
	}
	return http.StatusNoContent, nil, err
}

func (f *Front) fork(c call) (int, any, error) {
	request := struct {
		Timeout *int64 `json:"timeout"`
		Count   int    `json:"count"`
	}{Count: 1}
	lease, err := c.decodeFor(&request)
	if err != nil {
		return 0, nil, err
	}
	timeout, err := seconds("timeout", request.Timeout, shortTimeout)
	if err != nil {
		return 0, nil, err
	}
	wait, err := waitOf(lease.Labels)
	if err != nil {
		return 0, nil, err
	}
	group, err := c.api.Fork(c.Context(), lease.ID, api.ForkRequest{
		Count: request.Count, TTLSeconds: api.Seconds(timeout), WaitSeconds: wait, DropConnections: true,
	})
	var children []map[string]opened
	for _, child := range group.Leases {
		envd.Restored(c.Context(), c.api, child)
		children = append(children, map[string]opened{"sandbox": f.opened(c.caller, child)})
	}
	return http.StatusCreated, children, err
}
