package telemetry

import (
	"encoding/base64"
	"encoding/json"
	"regexp"
	"strings"

	"go.opentelemetry.io/otel/attribute"

	"github.com/paddock-rl/paddock/api"
)

const (
	// contentBytes bounds a command's text, and each stream of its output.
	contentBytes = 4 << 10
	// keptBytes also holds a token that begins within contentBytes.
	keptBytes = contentBytes + tokenBytes

	tokenBytes = 44
)

var tokenPattern = regexp.MustCompile(`(?:pdk|e2b)_[0-9a-fA-F]{40}`)

// tidy returns up to limit bytes of text, with no Paddock token. The result is UTF-8, since one string
// that is not would fail its whole batch.
func tidy(text string, limit int) string {
	text = text[:min(len(text), limit+tokenBytes)]
	if len(text) >= tokenBytes {
		text = tokenPattern.ReplaceAllLiteralString(text, strings.Repeat("*", tokenBytes))
	}
	// The copy lets go of what may be a megabyte of output.
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), limit)], "?"))
}

// arguments leaves out env and stdin, which are where callers put credentials.
func arguments(p api.Program) attribute.KeyValue {
	shown := struct {
		Command   string   `json:"command,omitempty"`
		Argv      []string `json:"argv,omitempty"`
		Truncated bool     `json:"truncated,omitempty"`
	}{Command: tidy(p.Command, contentBytes), Truncated: len(p.Command) > contentBytes}
	room := contentBytes
	for _, word := range p.Argv {
		if room > 0 {
			shown.Argv = append(shown.Argv, tidy(word, room))
		}
		room -= len(word) + 1
	}
	shown.Truncated = shown.Truncated || room < 0
	return object("gen_ai.tool.call.arguments", shown)
}

func output(r *api.ExecResult) attribute.KeyValue {
	stdout, stderr := r.Stdout, r.Stderr
	if r.Encoding == api.EncodingBase64 {
		stdout, stderr = decodeStart(stdout), decodeStart(stderr)
	}
	return object("gen_ai.tool.call.result", struct {
		Stdout    string `json:"stdout"`
		Stderr    string `json:"stderr"`
		Truncated bool   `json:"truncated,omitempty"`
	}{tidy(stdout, contentBytes), tidy(stderr, contentBytes), r.Truncated || max(len(stdout), len(stderr)) > contentBytes})
}

func decodeStart(text string) string {
	data, _ := base64.StdEncoding.DecodeString(text[:min(len(text), base64.StdEncoding.EncodedLen(keptBytes))]) // the node encoded it
	return string(data)
}

func object(key string, value any) attribute.KeyValue {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // it has only strings and booleans
	return attribute.String(key, strings.TrimSuffix(text.String(), "\n"))
}
