package e2b

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
)

// What a token is for. The number is the version of its fields.
const (
	forAccess  = "access1"
	forTraffic = "traffic1"
	forUpload  = "upload1"
)

// signer makes tokens that any allocator with the same secret can read, and nobody else can forge.
type signer struct{ key []byte }

func newSigner(secret string) signer {
	return signer{signer{[]byte(secret)}.mac("paddock e2b tokens")}
}

func (s signer) mac(text string) []byte {
	h := hmac.New(sha256.New, s.key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

// sign returns the same token for the same fields. It is safe in a header and in a URL.
func (s signer) sign(purpose string, fields ...string) string {
	var body strings.Builder
	for _, field := range fields {
		body.WriteString(base64.RawURLEncoding.EncodeToString([]byte(field)) + ".")
	}
	return body.String() + base64.RawURLEncoding.EncodeToString(s.mac(purpose+"."+body.String()))
}

// open returns the count fields of a token that was signed for purpose.
func (s signer) open(purpose, token string, count int) ([]string, bool) {
	fields := strings.SplitN(token, ".", count+1)
	if len(fields) != count+1 {
		return nil, false
	}
	fields = fields[:count]
	for i, field := range fields {
		plain, _ := base64.RawURLEncoding.DecodeString(field) // What is malformed gives another token.
		fields[i] = string(plain)
	}
	return fields, hmac.Equal([]byte(token), []byte(s.sign(purpose, fields...)))
}

// signFor is sign for a token that is worth no more than its caller's, and ends with it.
func (s signer) signFor(caller tenants.Caller, purpose string, fields ...string) string {
	who := caller.Tenant
	if caller.Token != "" {
		who += "/" + caller.Token
	}
	return s.sign(purpose, append([]string{who}, fields...)...)
}

// openFor returns the caller and the count fields of a token that signFor made for purpose.
func (s signer) openFor(purpose, token string, count int) (caller tenants.Caller, fields []string, ok bool) {
	fields, ok = s.open(purpose, token, count+1)
	if !ok {
		return caller, nil, false
	}
	caller.Tenant, caller.Token, _ = strings.Cut(fields[0], "/")
	return caller, fields[1:], true
}

// credential is what an access token says: all that a call into the sandbox needs, so that it looks nothing up.
// None of it changes while the sandbox lives, because clients keep their first token.
type credential struct {
	caller       tenants.Caller
	id, template string
	autoResume   bool
}

func credentialOf(caller tenants.Caller, lease api.Lease) credential {
	return credential{caller, lease.ID, lease.Template, lease.Labels[timeoutLabel] == pauseAndResume}
}

func (s signer) accessToken(p credential) string {
	return s.signFor(p.caller, forAccess, p.id, p.template, strconv.FormatBool(p.autoResume))
}

func (s signer) credential(accessToken string) (credential, bool) {
	caller, fields, ok := s.openFor(forAccess, accessToken, 3)
	if !ok {
		return credential{}, false
	}
	return credential{caller, fields[0], fields[1], fields[2] == "true"}, true
}
