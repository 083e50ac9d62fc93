package envd

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// kind is an error's code in Connect, and its HTTP status.
type kind struct {
	code   string
	status int
}

var (
	invalidArgument  = kind{"invalid_argument", http.StatusBadRequest}
	unauthenticated  = kind{"unauthenticated", http.StatusUnauthorized}
	permissionDenied = kind{"permission_denied", http.StatusForbidden}
	notFound         = kind{"not_found", http.StatusNotFound}
	alreadyExists    = kind{"already_exists", http.StatusConflict}
	dataLoss         = kind{"data_loss", http.StatusInternalServerError}
	internal         = kind{"internal", http.StatusInternalServerError}
	unimplemented    = kind{"unimplemented", http.StatusNotImplemented}
	gone             = kind{"unavailable", http.StatusBadGateway}
	unavailable      = kind{"unavailable", http.StatusServiceUnavailable}
	deadlineExceeded = kind{"deadline_exceeded", http.StatusGatewayTimeout}
	diskFull         = kind{"internal", http.StatusInsufficientStorage}
)

// failure is an error as this plane reports it.
type failure struct {
	kind
	message string
}

func (f *failure) Error() string { return f.message }

func failf(k kind, format string, args ...any) *failure {
	return &failure{k, fmt.Sprintf(format, args...)}
}

// The SDKs look for these words in a 502.
const wasNotFound = "The sandbox was not found"

var (
	// ErrGone is the answer for a sandbox that does not exist.
	ErrGone   error = failf(gone, wasNotFound)
	errPaused error = failf(gone, "%s: it is paused; connect to it to resume it", wasNotFound)
)

func is(err error, k kind) bool { return err != nil && failureOf(err).kind == k }

func failureOf(err error) *failure {
	if f, ok := errors.AsType[*failure](err); ok {
		return f
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return failf(deadlineExceeded, "the request's timeout has passed")
	}
	native, ok := errors.AsType[*api.Error](err)
	if !ok {
		return failf(unavailable, "%v", err)
	}
	k := unavailable
	switch native.Code {
	case api.CodeLeaseEnded, api.CodeSandboxFailed, api.CodeRolledBack:
		return failf(gone, "%s: %s", wasNotFound, Describe(err))
	case api.CodeInvalid:
		k = invalidArgument
	case api.CodeTooLarge:
		k = invalidArgument
		if native.Fault != "" { // A full disk has a fault: the guest's, or the platform's if it has disturbed the sandbox.
			k = diskFull
		}
	case api.CodeUnauthorized:
		k = unauthenticated
	case api.CodeForbidden:
		k = permissionDenied
	case api.CodeNotFound:
		k = notFound
	case api.CodeConflict:
		k = internal
	}
	return &failure{k, Describe(err)}
}

// explain turns an error of the native API into a failure. That API uses one code for the lease and for
// things in it, and they must be told apart: a sandbox that is gone must not pass for a file that is missing.
func (n native) explain(ctx context.Context, err error) error {
	switch code := api.CodeOf(err); {
	case err == nil:
		return nil
	case code == api.CodeConflict && err.Error() == api.Lease{ID: n.Lease, State: api.StatePaused}.Err().Error():
		return errPaused
	case code == api.CodeNotFound:
		if _, lookup := n.API.Lease(ctx, n.Lease); api.CodeOf(lookup) == api.CodeNotFound {
			return ErrGone
		} else if lookup != nil {
			return failureOf(lookup)
		}
	}
	return failureOf(err)
}

// connectError is an error in an RPC. Elsewhere the code is a number.
type connectError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// Fail answers a request of this plane with err, which may be an *api.Error, in the form that its SDK reads.
func Fail(w http.ResponseWriter, r *http.Request, err error) {
	switch f := failureOf(err); {
	case f.kind == gone || !isRPC(r.URL.Path):
		httpio.Reply(w, f.status, map[string]any{"code": f.status, "message": f.message})
	case isStream(r):
		(&stream{w: w}).end(f)
	default:
		httpio.Reply(w, f.status, connectError{f.code, f.message})
	}
}
