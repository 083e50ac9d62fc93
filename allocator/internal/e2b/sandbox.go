package e2b

import (
	"context"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

var errDiskOnly = unsupported("keeping a sandbox's disk without its memory", "leave that option out, and both are kept")

// find returns the lease of a sandbox, in any state.
func find(ctx context.Context, client *api.Client, id string) (api.Lease, error) {
	lease, err := client.Lease(ctx, id)
	if code := api.CodeOf(err); code == api.CodeNotFound || code == api.CodeInvalid || err == nil && lease.Labels[markLabel] == "" {
		return api.Lease{}, api.Errorf(api.CodeNotFound, "the sandbox %.80q was not found", id)
	}
	return withoutMove(lease), err
}

// withoutMove shows a moving lease as running, since the next call finds it so.
func withoutMove(lease api.Lease) api.Lease {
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
			return http.StatusOK, f.withKeys(c.caller, lease), err
		}
	}
	if isFalse(request.Memory) {
		return 0, nil, errDiskOnly
	}
	return http.StatusCreated, f.withKeys(c.caller, lease), resumeSandbox(c.Context(), c.api, lease, timeout)
}

// resume is the route that connect has replaced.
func (f *Front) resume(c call) (int, any, error) {
	status, body, err := f.connect(c)
	if err == nil && status == http.StatusOK {
		err = api.Errorf(api.CodeConflict, "the sandbox is running already")
	}
	return status, body, err
}

// resumeSandbox resumes a paused sandbox, and gives it a timeout.
func resumeSandbox(ctx context.Context, client *api.Client, lease api.Lease, timeout time.Duration) error {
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
	var children []map[string]withKeys
	for _, child := range group.Leases {
		envd.Restored(c.Context(), c.api, child)
		children = append(children, map[string]withKeys{"sandbox": f.withKeys(c.caller, child)})
	}
	return http.StatusCreated, children, err
}

const everywhere = "0.0.0.0/0"

// rules say where a sandbox may connect. Allowing beats denying, and what neither names is allowed.
type rules struct {
	AllowOut []string `json:"allowOut"`
	DenyOut  []string `json:"denyOut"`
}

// egress returns nil for all that the pool allows, which is as much of the internet as there is.
func (r rules) egress(internet *bool) (*api.Egress, error) {
	switch {
	case slices.Contains(r.AllowOut, everywhere):
		return nil, nil
	case isFalse(internet), slices.Contains(r.DenyOut, everywhere):
		return &api.Egress{Allow: append([]string{}, r.AllowOut...)}, nil
	case len(r.DenyOut) > 0:
		return nil, unsupported("denying only some addresses, like "+quote(r.DenyOut[0])+",", "deny "+everywhere+" and list the rest in allowOut")
	case len(r.AllowOut) > 0:
		return nil, api.Errorf(api.CodeInvalid, "allowOut shuts nothing out by itself; put %s in denyOut as well", everywhere)
	default:
		return nil, nil
	}
}

func setNetwork(c call) (int, any, error) {
	var request struct {
		rules
		AllowInternetAccess *bool `json:"allow_internet_access"`
	}
	lease, err := c.decodeFor(&request)
	if err != nil {
		return 0, nil, err
	}
	egress, err := request.egress(request.AllowInternetAccess)
	switch {
	case err != nil:
	case egress == nil:
		_, err = c.api.ResetEgress(c.Context(), lease.ID)
	default:
		_, err = c.api.SetEgress(c.Context(), lease.ID, *egress)
	}
	return http.StatusNoContent, nil, err
}

const (
	// sampleTime is how long the use of CPU is measured for.
	sampleTime = 100 * time.Millisecond
	// sampleAge is how far back a sample still counts: E2B takes one every 5 s.
	sampleAge = 5
)

type metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	// MemCache is required, and is not measured apart from MemUsed.
	MemCache  int64 `json:"memCache"`
	DiskUsed  int64 `json:"diskUsed"`
	DiskTotal int64 `json:"diskTotal"`
}

// metrics gives one sample, taken now. No history is kept, so a period in the past has none.
func metrics(c call) (int, any, error) {
	lease, err := c.sandbox()
	if err != nil {
		return 0, nil, err
	}
	start, err := c.number("start", 0, 0, math.MaxInt64)
	if err != nil {
		return 0, nil, err
	}
	end, err := c.number("end", math.MaxInt64, start, math.MaxInt64)
	if err != nil {
		return 0, nil, err
	}
	now := time.Now().Unix()
	if lease.State == api.StatePaused || start > now || end < now-sampleAge {
		return http.StatusOK, []metric{}, nil
	}
	before, err := c.api.Usage(c.Context(), lease.ID)
	if err != nil {
		return 0, nil, err
	}
	began := time.Now()
	_ = clock.Sleep(c.Context(), sampleTime)
	usage, err := c.api.Usage(c.Context(), lease.ID)
	available := time.Since(began).Seconds() * 1000 * float64(max(usage.VCPUs, 1))
	at := min(now, end)
	return http.StatusOK, []metric{{
		Timestamp: time.Unix(at, 0).UTC(), TimestampUnix: at,
		CPUCount: usage.VCPUs, CPUUsedPct: min(max(100*float64(usage.CPUMS-before.CPUMS)/available, 0), 100),
		MemUsed: usage.MemoryBytes, MemTotal: usage.MemoryLimitBytes, DiskUsed: usage.DiskBytes, DiskTotal: usage.DiskLimitBytes,
	}}, err
}
