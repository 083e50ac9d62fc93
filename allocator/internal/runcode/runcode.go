// Package runcode serves POST /run_code as SandboxFusion's clients call it, verl among them.
// Each call gets a lease of its own.
package runcode

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

const (
	// patience is how long a call waits for a slot, or for the end of an outage, if its caller does not hang up.
	patience = api.MaxWait
	// attempts bounds the sandboxes that one call may use, in case the program itself provokes a fault.
	attempts = 3
	// The wait before a lease is asked for again doubles from firstPause to longestPause.
	firstPause   = 250 * time.Millisecond
	longestPause = 4 * time.Second
)

// API is the native API, which does all the work.
type API interface {
	http.Handler
	Caller(ctx context.Context, token string) (tenants.Caller, error)
	Client(tenants.Caller) *api.Client
}

// Front serves /run_code, and passes every other request on to native.
func Front(native API) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/run_code" {
			native.ServeHTTP(w, r)
			return
		}
		j, r, err := admit(native, w, r)
		if err != nil {
			fail(w, err)
			return
		}
		stop := heartbeat(r.Context(), w, j.silence())
		result, err := j.insist(r.Context())
		begun := stop()
		switch {
		case !begun && err != nil:
			fail(w, err)
		case !begun:
			httpio.Reply(w, http.StatusOK, result)
		case err != nil:
			_ = json.NewEncoder(w).Encode(reply{Status: "SandboxError", Message: err.Error(), Files: map[string][]byte{}})
		default:
			_ = json.NewEncoder(w).Encode(result)
		}
	})
}

func fail(w http.ResponseWriter, err error) {
	if e, ok := errors.AsType[*api.Error](err); ok && passing(err) {
		// verl repeats a call after this status alone, and scores any other error as a failed test.
		httpio.Reply(w, http.StatusGatewayTimeout, api.ErrorBody{Error: e})
		return
	}
	httpio.Fail(w, err)
}

// passing says whether err is a fault of ours that another try may not meet.
func passing(err error) bool {
	e, ok := errors.AsType[*api.Error](err)
	return ok && (e.Retryable || e.Fault == api.FaultPlatform)
}

// admit reads the request, and returns it again with its caller's trace.
func admit(native API, w http.ResponseWriter, r *http.Request) (j job, _ *http.Request, err error) {
	if r.Method != http.MethodPost {
		return j, r, api.Errorf(api.CodeInvalid, "/run_code takes POST, not %.20s", r.Method)
	}
	caller, err := authenticate(native, r)
	if err != nil {
		return j, r, err
	}
	r = telemetry.Admit(r, "/run_code", caller.Tenant)
	j.client = native.Client(caller)
	if j.lease, err = leaseOf(r.URL.RawQuery); err != nil {
		return j, r, err
	}
	if j.request, err = readRequest(w, r); err != nil {
		return j, r, err
	}
	j.files, err = j.archive()
	return j, r, err
}

// authenticate also takes the token as a password, since verl can be given a URL and no header.
func authenticate(native API, r *http.Request) (tenants.Caller, error) {
	_, token, ok := r.BasicAuth()
	if scheme, bearer, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		token, ok = bearer, true
	}
	if !ok {
		return tenants.Caller{}, api.Errorf(api.CodeUnauthorized, "call http://verl:TOKEN@HOST:PORT/run_code, or send the header Authorization: Bearer TOKEN")
	}
	return native.Caller(r.Context(), token)
}

func leaseOf(rawQuery string) (api.LeaseRequest, error) {
	// The TTL only matters if this allocator dies, and does not run out during a command.
	lease := api.LeaseRequest{TTLSeconds: new(60.0), Labels: map[string]string{"paddock.front": "run_code"}}
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return lease, api.Errorf(api.CodeInvalid, "the query is malformed (%.200v); percent-encode its values", err)
	}
	fields := map[string]*string{"pool": &lease.Pool, "template": &lease.Template, "image": &lease.Image}
	for name, values := range query {
		if fields[name] == nil || len(values) > 1 {
			return lease, api.Errorf(api.CodeInvalid, "unknown or repeated query parameter %.60q; /run_code takes pool, template and image", name)
		}
		*fields[name] = values[0]
	}
	return lease, nil
}

// insist runs the job in new sandboxes until no fault of ours has touched the result.
func (j job) insist(ctx context.Context) (result reply, err error) {
	last := time.Now().Add(patience)
	used := 0
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		j.lease.WaitSeconds = new(max(0, time.Until(last).Seconds()))
		var lease api.Lease
		lease, err = j.client.CreateLease(ctx, j.lease)
		if refusal, ok := errors.AsType[*api.Error](err); !ok || !refusal.Retryable {
			used++ // waiting is no attempt
		}
		if err == nil {
			result, err = j.run(ctx, lease)
			// If this fails, the TTL ends the lease.
			_ = j.client.Release(context.WithoutCancel(ctx), lease.ID)
		}
		if !passing(err) || used == attempts || time.Until(last) < pause {
			return result, err
		}
		if clock.Sleep(ctx, pause) != nil {
			return result, err
		}
	}
}
