// Package runcode serves POST /run_code as SandboxFusion's clients call it, verl among them.
// Each call gets a lease of its own.
package runcode

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/allocator/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/api/httpio"
	"github.com/paddock-rl/paddock/clock"
	"github.com/paddock-rl/paddock/telemetry"
)

const (
	// verl hangs up ten seconds after the sum of the two timeouts. No run starts later than slack after
	// compile_timeout, so that verl is still there for the reply.
	slack = 7 * time.Second
	// attempts bounds the sandboxes that one call may use, in case the program itself provokes a fault.
	attempts = 3
	// outagePause is the wait before a lease is asked for again.
	outagePause = 250 * time.Millisecond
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
		result, err := serve(native, w, r)
		if e, ok := errors.AsType[*api.Error](err); ok && passing(err) {
			// verl repeats a call after this status alone, and scores any other error as a failed test.
			httpio.Reply(w, http.StatusGatewayTimeout, api.ErrorBody{Error: e})
		} else if err != nil {
			httpio.Fail(w, err)
		} else {
			httpio.Reply(w, http.StatusOK, result)
		}
	})
}

// passing says whether err is a fault of ours that another try may not meet.
func passing(err error) bool {
	e, ok := errors.AsType[*api.Error](err)
	return ok && (e.Retryable || e.Fault == api.FaultPlatform)
}

func serve(native API, w http.ResponseWriter, r *http.Request) (reply, error) {
	if r.Method != http.MethodPost {
		return reply{}, api.Errorf(api.CodeInvalid, "/run_code takes POST, not %.20s", r.Method)
	}
	caller, err := authenticate(native, r)
	if err != nil {
		return reply{}, err
	}
	r = telemetry.Admit(r, "/run_code", caller.Tenant)
	j := job{client: native.Client(caller)}
	if j.lease, err = leaseOf(r.URL.RawQuery); err != nil {
		return reply{}, err
	}
	if j.request, err = readRequest(w, r); err != nil {
		return reply{}, err
	}
	if j.files, err = j.archive(); err != nil {
		return reply{}, err
	}
	return j.insist(r.Context(), time.Now().Add(time.Duration(j.CompileTimeout*float64(time.Second))+slack))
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

// insist runs the job in new sandboxes until no fault of ours has touched the result. None starts after last.
func (j job) insist(ctx context.Context, last time.Time) (result reply, err error) {
	for used := 0; ; {
		j.lease.WaitSeconds = new(max(0, time.Until(last).Seconds()))
		var lease api.Lease
		if lease, err = j.client.CreateLease(ctx, j.lease); err == nil {
			used++
			result, err = j.run(ctx, lease)
			// If this fails, the TTL ends the lease.
			_ = j.client.Release(context.WithoutCancel(ctx), lease.ID)
		}
		if !passing(err) || used == attempts || time.Until(last) < outagePause {
			return result, err
		}
		if clock.Sleep(ctx, outagePause) != nil {
			return result, err
		}
	}
}
