package httpio

import (
	"errors"
	"io"
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/strictjson"
)

// Decode reads a JSON object of at most api.MaxRequestBytes into a struct, and then calls the
// struct's Validate method if it has one. An empty body reads as {}. Package strictjson has the rules.
func Decode(w http.ResponseWriter, r *http.Request, into any) error {
	if r.ContentLength > api.MaxRequestBytes {
		return TooLarge(api.MaxRequestBytes)
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, api.MaxRequestBytes))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return TooLarge(api.MaxRequestBytes)
	}
	if err != nil {
		return api.Errorf(api.CodeInvalid, "the request's body was cut short: %v", err)
	}
	if err := strictjson.DecodeObject("the body", body, into); errors.Is(err, strictjson.ErrNotUTF8) {
		return api.Errorf(api.CodeInvalid, "%v; send binary data as base64 or as a file", err)
	} else if err != nil {
		return api.Errorf(api.CodeInvalid, "%v", err)
	}
	if v, ok := into.(interface{ Validate() error }); ok {
		return v.Validate()
	}
	return nil
}

// TooLarge is the error for a request whose body is over limit.
func TooLarge(limit int64) error {
	return api.Errorf(api.CodeTooLarge, "the request's body is over this route's limit of %d bytes", limit)
}
