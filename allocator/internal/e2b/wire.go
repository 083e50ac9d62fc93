package e2b

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// unsupportedError is a request that E2B would serve.
type unsupportedError string

func (e unsupportedError) Error() string { return string(e) }

func unsupported(what, advice string) error {
	return unsupportedError(what + " is not supported by Paddock; " + advice)
}

func quote(text string) string { return fmt.Sprintf("%.120q", text) }

// failure is the body of an error. The SDKs go by Code, and not by the reply's status.
type failure struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	// ErrorCode is the native one.
	ErrorCode api.Code `json:"error_code,omitempty"`
}

func failureOf(err error) failure {
	if _, ok := errors.AsType[unsupportedError](err); ok {
		return failure{Code: http.StatusNotImplemented, Message: err.Error()}
	}
	code := api.CodeOf(err)
	status := code.Status()
	switch code {
	case api.CodeNoCapacity: // Harbor waits for room if it reads these words.
		return failure{status, "the maximum number of concurrent sandboxes or builds is reached: " + err.Error(), code}
	case api.CodeQuota:
		return failure{status, "the maximum number of concurrent sandboxes, or another quota, is reached: " + err.Error(), code}
	case api.CodeLeaseEnded, api.CodeSandboxFailed:
		status = http.StatusNotFound
	case api.CodeTemplateFailed, api.CodeUnsatisfiable: // To E2B's clients, 422 is an outcome that is not known.
		status = http.StatusBadRequest
	}
	return failure{Code: status, Message: envd.Describe(err), ErrorCode: code}
}

func reply(w http.ResponseWriter, status int, body any, err error) {
	if err != nil {
		f := failureOf(err)
		status, body = f.Code, f
	}
	switch status {
	case http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	case http.StatusTooManyRequests: // It has waited already. A retry would only run into the client's own limit.
		w.Header().Set("Should-Retry", "false")
	}
	httpio.Reply(w, status, body)
}

// decode reads a JSON body into the struct that into points at. An empty body is {}.
func (c call) decode(into any) error {
	text, err := io.ReadAll(http.MaxBytesReader(c.w, c.Body, api.MaxRequestBytes))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return httpio.TooLarge(api.MaxRequestBytes)
	} else if err != nil {
		return api.Errorf(api.CodeInvalid, "the request's body was cut short: %v", err)
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil
	}
	err = json.Unmarshal(text, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return api.Errorf(api.CodeInvalid, "the field %s cannot be this %.40s", quote(wrong.Field), wrong.Value)
	} else if err != nil {
		return api.Errorf(api.CodeInvalid, "the body is not a JSON object: %.200v", err)
	}
	var value any
	_ = json.Unmarshal(text, &value) // It has just been parsed.
	return refuseUnknown("", value, reflect.TypeOf(into))
}

// refuseUnknown names the first field of value that asks for something, and that t has no place for.
// Passing over it could leave a sandbox less restricted than its caller thinks. A field that is empty
// asks for nothing, so later SDKs can add theirs.
func refuseUnknown(at string, value any, t reflect.Type) error {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if items, ok := value.([]any); ok && t.Kind() == reflect.Slice {
		for _, item := range items {
			if err := refuseUnknown(at, item, t.Elem()); err != nil {
				return err
			}
		}
	}
	object, ok := value.(map[string]any)
	if !ok || t.Kind() != reflect.Struct {
		return nil
	}
	fields := reflect.VisibleFields(t)
	for _, name := range slices.Sorted(maps.Keys(object)) {
		i := slices.IndexFunc(fields, func(f reflect.StructField) bool { return strings.EqualFold(f.Tag.Get("json"), name) })
		if i >= 0 {
			if err := refuseUnknown(at+name+".", object[name], fields[i].Type); err != nil {
				return err
			}
		} else if !isEmpty(object[name]) {
			return unsupported("the field "+quote(at+name), "leave it out")
		}
	}
	return nil
}

func isEmpty(value any) bool {
	switch v := value.(type) {
	case []any:
		return len(v) == 0
	case map[string]any:
		return len(v) == 0
	default:
		return v == nil || v == false || v == "" || v == 0.0
	}
}

// isFalse tells a field that was set to false from one that was left out.
func isFalse(field *bool) bool { return field != nil && !*field }

// number reads a whole number from the query.
func (c call) number(name string, fallback, least, most int64) (int64, error) {
	text := c.URL.Query().Get(name)
	if text == "" {
		return fallback, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		return 0, api.Errorf(api.CodeInvalid, "%s must be a whole number from %d to %d, not %.30q", name, least, most, text)
	}
	return n, nil
}
