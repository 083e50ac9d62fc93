package envd

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"net/http"
	"strconv"
	"time"
)

// Signature is what a signed URL of /files has in place of an access token. The SDKs make it from the
// token, so it names no sandbox, and holds for one path, one user and one direction.
type Signature struct {
	given, path, operation, user, expiry string
}

// SignatureOf returns the signature of a request for /files, if it has one.
func SignatureOf(r *http.Request) (Signature, bool) {
	query := r.URL.Query()
	s := Signature{
		given: query.Get("signature"), path: query.Get("path"), user: query.Get("username"),
		operation: "read", expiry: query.Get("signature_expiration"),
	}
	if r.Method == http.MethodPost {
		s.operation = "write"
	}
	return s, r.URL.Path == "/files" && s.given != ""
}

// Check returns an error, for Fail, if s has expired.
func (s Signature) Check(now time.Time) error {
	if s.expiry == "" {
		return nil
	}
	if expiry, err := strconv.ParseInt(s.expiry, 10, 64); err != nil {
		return failf(invalidArgument, "signature_expiration must be a time in Unix seconds, not %.40q", s.expiry)
	} else if expiry < now.Unix() {
		return failf(unauthenticated, "signature is already expired")
	}
	return nil
}

// Matches reports whether s was made from an access token.
func (s Signature) Matches(token string) bool {
	text := s.path + ":" + s.operation + ":" + s.user + ":" + token
	if s.expiry != "" {
		text += ":" + s.expiry
	}
	sum := sha256.Sum256([]byte(text))
	return subtle.ConstantTimeCompare([]byte(s.given), []byte("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))) == 1
}
