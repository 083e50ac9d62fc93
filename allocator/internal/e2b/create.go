package e2b

import (
	"cmp"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/api"
)

const (
	// E2B's defaults: of the /v2 routes, and of forks and the older routes.
	defaultTimeout = 5 * time.Minute
	shortTimeout   = 15 * time.Second
	// slotWait ends before the 60 s that the SDKs give a request, so that they hear why there is no sandbox.
	slotWait = 50 * time.Second
)

// A sandbox's metadata is its lease's labels. These are the front's own, and clients do not see them.
const (
	// markLabel is on every sandbox. Other leases do not exist here, so that no clean-up kills them.
	markLabel, marked = "paddock.e2b", "1"
	// timeoutLabel is missing if the timeout kills the sandbox.
	timeoutLabel, pauseOnly, pauseAndResume = markLabel + ".timeout", "pause", "pause-and-resume"
	// privateLabel is set if ports need a token.
	privateLabel = markLabel + ".private"
	// hostLabel is the Host that servers in the sandbox see.
	hostLabel = markLabel + ".host"
)

// Keys of metadata that stand for what E2B has no field for.
const (
	poolKey = "paddock.pool"
	waitKey = "paddock.wait_seconds"
)

type createRequest struct {
	TemplateID string            `json:"templateID"`
	Timeout    *int64            `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	CPUCount   int               `json:"cpuCount"`
	MemoryMB   int               `json:"memoryMB"`
	// Secure changes nothing: every sandbox has an access token.
	Secure              bool  `json:"secure"`
	AllowInternetAccess *bool `json:"allow_internet_access"`
	Network             struct {
		rules
		AllowPublicTraffic *bool  `json:"allowPublicTraffic"`
		MaskRequestHost    string `json:"maskRequestHost"`
	} `json:"network"`
	AutoPause       bool  `json:"autoPause"`
	AutoPauseMemory *bool `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	VolumeMounts []volumeMount `json:"volumeMounts"`
}

type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

func (f *Front) create(timeout time.Duration) handler {
	return func(c call) (int, any, error) {
		var asked createRequest
		if err := c.decode(&asked); err != nil {
			return 0, nil, err
		}
		request, err := asked.leaseRequest(timeout)
		if err != nil {
			return 0, nil, err
		}
		lease, err := f.createLease(c, request, asked)
		if err == nil { // A repeated key gives the first sandbox, whatever has become of it.
			err = lease.Err()
		}
		return http.StatusCreated, f.withKeys(c.caller, lease), err
	}
}

// createLease takes the sandbox from an image, a template or a snapshot, in that order.
func (f *Front) createLease(c call, request api.LeaseRequest, asked createRequest) (lease api.Lease, err error) {
	ctx, client, fromSnapshot := c.Context(), c.api, request
	request.Pool = cmp.Or(request.Pool, f.config.poolOf(c.caller.Tenant))
	if err := asked.fits(c, request.Pool); err != nil {
		return lease, err
	}
	request.Image = asked.Metadata[f.config.ImageKey]
	if request.Image != "" {
		return client.CreateLease(ctx, request)
	}
	if request.Template, err = f.refs.resolve(c, asked.TemplateID); request.Template == "" {
		return lease, cmp.Or[error](err, api.Errorf(api.CodeInvalid, "templateID is required"))
	}
	if lease, err = client.CreateLease(ctx, request); api.CodeOf(err) != api.CodeNotFound {
		return lease, err
	}
	snapshot, missing := client.Snapshot(ctx, request.Template)
	if api.CodeOf(missing) == api.CodeUnavailable {
		return api.Lease{}, missing
	} else if missing != nil {
		return api.Lease{}, err
	}
	fromSnapshot.Snapshot = snapshot.ID
	lease, err = client.CreateLease(ctx, fromSnapshot)
	envd.Restored(ctx, client, lease)
	return lease, err
}

// fits refuses a size that a pool's sandboxes do not have.
func (r createRequest) fits(c call, pool string) error {
	if r.CPUCount <= 0 && r.MemoryMB <= 0 {
		return nil
	}
	byPool, err := shapes(c.Context(), c.api)
	if has := byPool[pool]; has.MemoryMB > 0 && (r.CPUCount > has.VCPUs || r.MemoryMB > has.MemoryMB) {
		return api.Errorf(api.CodeInvalid, "sandboxes of the pool %s have %d vcpus and %d MB of memory; the metadata key %s chooses another pool",
			pool, has.VCPUs, has.MemoryMB, poolKey)
	}
	return err
}

// leaseRequest translates all but what the sandbox is made from.
func (r createRequest) leaseRequest(timeout time.Duration) (request api.LeaseRequest, err error) {
	if timeout, err = seconds("timeout", r.Timeout, timeout); err != nil {
		return request, err
	}
	request = api.LeaseRequest{Pool: r.Metadata[poolKey], Env: r.EnvVars, TTLSeconds: api.Seconds(timeout), FixedTTL: true}
	if request.WaitSeconds, err = waitOf(r.Metadata); err != nil {
		return request, err
	}
	if request.Labels, err = r.labels(); err != nil {
		return request, err
	}
	if request.Egress, err = r.Network.egress(r.AllowInternetAccess); err != nil {
		return request, err
	}
	switch {
	case r.AutoPause && isFalse(r.AutoPauseMemory):
		return request, errDiskOnly
	case r.AutoPause:
		request.OnExpiry = api.OnExpiryPause
	}
	for _, mount := range r.VolumeMounts {
		request.Volumes = append(request.Volumes, api.VolumeMount{Name: mount.Name, Path: mount.Path})
	}
	return request, nil
}

func (r createRequest) labels() (map[string]string, error) {
	const reserved = 4
	if len(r.Metadata) > api.MaxLabels-reserved {
		return nil, api.Errorf(api.CodeInvalid, "metadata has %d entries; the limit is %d", len(r.Metadata), api.MaxLabels-reserved)
	}
	for key := range r.Metadata {
		if isReservedLabel(key) {
			return nil, api.Errorf(api.CodeInvalid, "metadata: the key %.60q is reserved", key)
		}
	}
	labels := map[string]string{markLabel: marked}
	maps.Copy(labels, r.Metadata)
	switch {
	case r.AutoResume.Enabled && !r.AutoPause:
		return nil, api.Errorf(api.CodeInvalid, "autoResume needs autoPause")
	case r.AutoResume.Enabled:
		labels[timeoutLabel] = pauseAndResume
	case r.AutoPause:
		labels[timeoutLabel] = pauseOnly
	}
	if isFalse(r.Network.AllowPublicTraffic) {
		labels[privateLabel] = marked
	}
	if mask := r.Network.MaskRequestHost; mask != "" {
		if !hostPattern.MatchString(maskedHost(mask, "1")) {
			return nil, api.Errorf(api.CodeInvalid, "network.maskRequestHost %.80q is not a host, like localhost:${PORT}", mask)
		}
		labels[hostLabel] = mask
	}
	return labels, api.CheckLabels("metadata", r.Metadata)
}

func isReservedLabel(label string) bool { return strings.HasPrefix(label+".", markLabel+".") }

// waitOf returns how long a sandbox with that metadata waits for a slot.
func waitOf(metadata map[string]string) (*float64, error) {
	text, ok := metadata[waitKey]
	if !ok {
		return api.Seconds(slotWait), nil
	}
	wait, err := strconv.ParseFloat(text, 64)
	if limit := api.MaxWait.Seconds(); err != nil || !(wait >= 0 && wait <= limit) {
		return nil, api.Errorf(api.CodeInvalid, "metadata: %s must be a number from 0 to %g, not %.20q", waitKey, limit, text)
	}
	return &wait, nil
}
