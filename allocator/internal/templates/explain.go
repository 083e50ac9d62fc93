package templates

import (
	"errors"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/build"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/store"
)

// maxMessageBytes keeps an error, which may quote a command, well inside a Consul record.
const maxMessageBytes = 8 << 10

var errShuttingDown = api.Errorf(api.CodeUnavailable, "this allocator is shutting down; try again")

// explain says what a failed build means to its caller. Only a failure that the request or its
// sources brought about is without a fault.
func explain(err error) *api.Error {
	failure := classify(err)
	if len(failure.Message) > maxMessageBytes {
		failure.Message = failure.Message[:maxMessageBytes] + "…"
	}
	return failure
}

func classify(err error) *api.Error {
	failed := func(advice string) *api.Error { return api.Errorf(api.CodeTemplateFailed, "%v%s", err, advice) }
	platform := func(failure *api.Error, retryable bool) *api.Error {
		failure.Fault, failure.Retryable = api.FaultPlatform, retryable
		return failure
	}
	_, step := errors.AsType[*build.Error](err)
	refusal, refused := errors.AsType[*api.Error](err)
	switch {
	case refused:
		whole := *refusal
		whole.Message = err.Error()
		return &whole
	case errors.Is(err, source.ErrNotAllowed):
		return api.Errorf(api.CodeForbidden, "%v", err)
	case errors.Is(err, source.ErrUnavailable):
		return platform(failed(""), true)
	case errors.Is(err, store.ErrNoSpace):
		return storeFull(api.CodeTemplateFailed, err)
	case errors.Is(err, store.ErrNotFound), errors.Is(err, store.ErrCorrupt):
		return platform(failed("; build it again with no_cache"), false)
	case step, errors.Is(err, source.ErrNotFound), errors.Is(err, source.ErrLogin),
		errors.Is(err, source.ErrPlatform), errors.Is(err, image.ErrInvalid):
		return failed("")
	default:
		return api.Errorf(api.CodeUnavailable, "%v", err)
	}
}

func storeFull(code api.Code, err error) *api.Error {
	failure := api.Errorf(code, "the store's disk is full (%v); delete templates and collect the store, or give it more room", err)
	failure.Fault = api.FaultPlatform
	return failure
}
