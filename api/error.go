package api

import (
	"errors"
	"fmt"
	"net/http"
)

// Code says what kind of error a call met.
type Code string

// The error codes.
const (
	CodeInvalid          Code = "invalid"
	CodeUnauthorized     Code = "unauthorized"
	CodeForbidden        Code = "forbidden"
	CodeNotFound         Code = "not_found"
	CodeSandboxFailed    Code = "sandbox_failed"
	CodeRolledBack       Code = "rolled_back"
	CodeConflict         Code = "conflict"
	CodeLeaseEnded       Code = "lease_ended"
	CodeTooLarge         Code = "too_large"
	CodeTemplateFailed   Code = "template_failed"
	CodeUnsatisfiable    Code = "unsatisfiable"
	CodeNoCapacity       Code = "no_capacity"
	CodeQuota            Code = "quota"
	CodeTemplateBuilding Code = "template_building"
	CodeUnavailable      Code = "unavailable"
)

var statuses = map[Code]int{
	CodeInvalid:          http.StatusBadRequest,
	CodeUnauthorized:     http.StatusUnauthorized,
	CodeForbidden:        http.StatusForbidden,
	CodeNotFound:         http.StatusNotFound,
	CodeSandboxFailed:    http.StatusConflict,
	CodeRolledBack:       http.StatusConflict,
	CodeConflict:         http.StatusConflict,
	CodeLeaseEnded:       http.StatusGone,
	CodeTooLarge:         http.StatusRequestEntityTooLarge,
	CodeTemplateFailed:   http.StatusUnprocessableEntity,
	CodeUnsatisfiable:    http.StatusUnprocessableEntity,
	CodeNoCapacity:       http.StatusTooManyRequests,
	CodeQuota:            http.StatusTooManyRequests,
	CodeTemplateBuilding: http.StatusServiceUnavailable,
	CodeUnavailable:      http.StatusServiceUnavailable,
}

// Status returns the HTTP status that carries c.
func (c Code) Status() int {
	if status, ok := statuses[c]; ok {
		return status
	}
	return http.StatusServiceUnavailable
}

// Error is the body of every reply that is not a success.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Retryable says that the same call may succeed later.
	Retryable bool `json:"retryable"`
	// Fault is empty where the caller is at fault, or nobody.
	Fault Fault `json:"fault,omitempty"`
	// Step comes with rolled_back; see Rollback.
	Step *int `json:"step,omitempty"`
}

// ErrorBody is how an Error is written in a reply.
type ErrorBody struct {
	Error *Error `json:"error"`
}

// Errorf returns an Error. The codes that ask for a retry are the platform's fault.
func Errorf(code Code, format string, args ...any) *Error {
	e := &Error{Code: code, Message: fmt.Sprintf(format, args...)}
	if status := code.Status(); status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable {
		e.Retryable, e.Fault = true, FaultPlatform
	}
	return e
}

func (e *Error) Error() string { return e.Message }

// CodeOf returns the code of the Error in err's chain, or "" if there is none.
func CodeOf(err error) Code {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return ""
}

// Err returns the error that calls on l get in its present state, or nil if it is running.
func (l Lease) Err() error {
	why := string(l.Reason)
	if l.Detail != "" {
		why += ": " + l.Detail
	}
	switch l.State {
	case StateFailed:
		// No advice to reset it: many who read this have released the lease by then.
		message := fmt.Sprintf("the sandbox of lease %s failed (%s)", l.ID, why)
		return &Error{Code: CodeSandboxFailed, Message: message, Fault: l.Verdict().Fault()}
	case StatePaused:
		if l.Moving() {
			return Errorf(CodeUnavailable, "lease %s is moving to another slot; repeat the call", l.ID)
		}
		if l.RolledBack == nil {
			return Errorf(CodeConflict, "lease %s is paused; resume it first", l.ID)
		}
		message := fmt.Sprintf("lease %s lost its node and was rolled back to step %d; resume it to go on from there", l.ID, l.RolledBack.Step)
		return &Error{Code: CodeRolledBack, Message: message, Fault: FaultPlatform, Step: &l.RolledBack.Step}
	case StateEnded:
		return &Error{Code: CodeLeaseEnded, Message: fmt.Sprintf("lease %s has ended (%s)", l.ID, why), Fault: l.Verdict().Fault()}
	default:
		return nil
	}
}
