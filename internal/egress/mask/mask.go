// Package mask hides secrets in what an upstream sends back.
//
// Each byte of a match becomes an asterisk, so lengths and offsets stay true.
package mask

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// minEncoded is the shortest encoded form that is masked. Shorter ones would match by chance.
const minEncoded = 8

// Set is a set of strings to hide. The zero Set hides nothing.
type Set struct{ patterns [][]byte }

// New returns a Set of the secrets, as they are and as JSON, Go, URLs and base64 spell them.
func New(secrets ...string) Set {
	var forms []string
	for _, secret := range secrets {
		if secret != "" {
			forms = append(forms, secret)
		}
		forms = append(forms, slices.DeleteFunc(encodings(secret), func(form string) bool { return len(form) < minEncoded })...)
	}
	slices.Sort(forms)
	var s Set
	for _, form := range slices.Compact(forms) {
		s.patterns = append(s.patterns, []byte(form))
	}
	return s
}

func encodings(secret string) []string {
	unquote := func(quoted string) string { return quoted[1 : len(quoted)-1] }
	asJSON, _ := json.Marshal(secret) // a string always marshals
	quoted := unquote(strconv.Quote(secret))
	forms := []string{
		unquote(string(asJSON)), quoted, strings.ReplaceAll(quoted, "/", `\/`),
		url.QueryEscape(secret), url.PathEscape(secret),
	}
	// Inside longer base64 the secret can start at three offsets. Take the characters that
	// depend on it alone.
	for offset := range 3 {
		padded := append(make([]byte, offset), secret...)
		from, to := (offset*8+5)/6, len(padded)*8/6
		for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
			forms = append(forms, encoding.EncodeToString(padded)[min(from, to):to])
		}
	}
	return forms
}

// With returns a Set that also hides these exact strings.
func (s Set) With(exact ...string) Set {
	patterns := slices.Clone(s.patterns)
	for _, text := range exact {
		if text != "" {
			patterns = append(patterns, []byte(text))
		}
	}
	return Set{patterns}
}

// String masks a whole text.
func (s Set) String(text string) string {
	stream := stream{set: s}
	return string(stream.next([]byte(text), true))
}

// Header masks h's values, and drops fields whose names hold a secret in any case.
func (s Set) Header(h http.Header) {
	for name, values := range h {
		for i, value := range values {
			values[i] = s.String(value)
		}
		lower := bytes.ToLower([]byte(name))
		if slices.ContainsFunc(s.patterns, func(p []byte) bool { return len(p) >= minEncoded && bytes.Contains(lower, bytes.ToLower(p)) }) {
			delete(h, name)
		}
	}
}

// stream masks a text that comes in pieces. It holds back only an end that could begin a match.
type stream struct {
	set Set
	// held is not yet given out, and raw is the same bytes before masking: matches may overlap.
	held, raw []byte
	given     int // how much of held and raw the last call gave out
}

// next takes a piece and returns what is now safe to pass on, valid until the next call.
func (s *stream) next(piece []byte, last bool) []byte {
	s.held = append(s.held[:copy(s.held, s.held[s.given:])], piece...)
	s.raw = append(s.raw[:copy(s.raw, s.raw[s.given:])], piece...)
	s.given = len(s.raw)
	for _, pattern := range s.set.patterns {
		for at := 0; ; at++ {
			found := bytes.Index(s.raw[at:], pattern)
			if found < 0 {
				break
			}
			at += found
			for i := range pattern {
				s.held[at+i] = '*'
			}
		}
		for at := max(0, len(s.raw)-len(pattern)+1); !last && at < s.given; at++ {
			if bytes.HasPrefix(pattern, s.raw[at:]) {
				s.given = at
			}
		}
	}
	return s.held[:s.given]
}

// pending is the number of bytes held back.
func (s *stream) pending() int { return len(s.held) - s.given }
