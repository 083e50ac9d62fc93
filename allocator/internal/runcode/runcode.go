// Package runcode serves POST /run_code as SandboxFusion's clients call it, verl among them.
// Each call gets a lease of its own.
package runcode

import (
	"context"
	"encoding/json"
	"errors"
	"io"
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
	// longestWait is how long a call waits for a slot, or for the end of an outage, if its caller does not hang up.
	longestWait = api.MaxWait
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
		x, r, err := admit(native, w, r)
		if err != nil {
			fail(w, err)
			return
		}
		stop := heartbeat(r.Context(), w, x.silence())
		result, err := x.runWithRetries(r.Context())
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
	if e, ok := errors.AsType[*api.Error](err); ok && retryable(err) {
		// verl repeats a call after this status alone, and scores any other error as a failed test.
		httpio.Reply(w, http.StatusGatewayTimeout, api.ErrorBody{Error: e})
		return
	}
	httpio.Fail(w, err)
}

// retryable says whether err is a fault of the platform that another try may not meet.
func retryable(err error) bool {
	e, ok := errors.AsType[*api.Error](err)
	return ok && (e.Retryable || e.Fault == api.FaultPlatform)
}

// admit reads the request, and returns it again with its caller's trace.
func admit(native API, w http.ResponseWriter, r *http.Request) (x execution, _ *http.Request, err error) {
	if r.Method != http.MethodPost {
		return x, r, api.Errorf(api.CodeInvalid, "/run_code takes POST, not %.20s", r.Method)
	}
	caller, err := authenticate(native, r)
	if err != nil {
		return x, r, err
	}
	r = telemetry.Admit(r, "/run_code", caller.Tenant)
	x.client = native.Client(caller)
	if x.lease, err = leaseOf(r.URL.RawQuery); err != nil {
		return x, r, err
	}
	if x.request, err = readRequest(w, r); err != nil {
		return x, r, err
	}
	x.files, err = x.archive()
	return x, r, err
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

// runWithRetries runs the code in new sandboxes until no fault of the platform has touched the result.
func (x execution) runWithRetries(ctx context.Context) (result reply, err error) {
	last := time.Now().Add(longestWait)
	used := 0
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		x.lease.WaitSeconds = new(max(0, time.Until(last).Seconds()))
		var lease api.Lease
		lease, err = x.client.CreateLease(ctx, x.lease)
		if refusal, ok := errors.AsType[*api.Error](err); !ok || !refusal.Retryable {
			used++ // A refusal that only says to wait is no attempt.
		}
		if err == nil {
			result, err = x.run(ctx, lease)
			// If this fails, the TTL ends the lease.
			_ = x.client.Release(context.WithoutCancel(ctx), lease.ID)
		}
		if !retryable(err) || used == attempts || time.Until(last) < pause {
			return result, err
		}
		if clock.Sleep(ctx, pause) != nil {
			return result, err
		}
	}
}

// longestSilence is under the idle timeout of common proxies.
const longestSilence = 30 * time.Second

// silence is how long the reply may go without a byte. verl hangs up when no byte has come for ten
// seconds more than the two timeouts together, but has no limit on the call as a whole.
func (r request) silence() time.Duration {
	return min(time.Duration((r.CompileTimeout+r.RunTimeout+5)*float64(time.Second)), longestSilence)
}

// heartbeat keeps the caller listening with a space after each silence, which JSON allows before a value.
// Nothing else may use w until stop has returned. That reports whether the reply has begun, with the status 200.
func heartbeat(ctx context.Context, w http.ResponseWriter, silence time.Duration) (stop func() (begun bool)) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan bool)
	go func() {
		begun := false
		for clock.Sleep(ctx, silence) == nil {
			if !begun {
				w.Header().Set("Content-Type", "application/json")
				w.Header().Set("X-Accel-Buffering", "no") // or nginx would hold the spaces back
				begun = true
			}
			// A caller that has gone ends ctx.
			_, _ = io.WriteString(w, " ")
			_ = http.NewResponseController(w).Flush()
		}
		ended <- begun
	}()
	return func() bool {
		cancel()
		return <-ended
	}
}
