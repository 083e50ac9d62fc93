package main_test

import (
	"encoding/json"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"unicode"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/apitest"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// hostile has escapes of seven and eight bits, a forged row, bidi overrides and invisible characters.
const hostile = "EVIL\x1b]0;x\a\x1b[2J\u009b2J\x7f\b\r\nFORGED\t\u202e\u2066\u200b\u2028\U000e0041"

// hostileValue fits a schema, and has hostile in every string and every key of a map.
func hostileValue(schema *openapi3.Schema) any {
	switch {
	case len(schema.AllOf) == 1:
		return hostileValue(schema.AllOf[0].Value)
	case schema.Format == "date-time":
		return "2030-01-02T03:04:05Z"
	case schema.Type.Includes("string"):
		return hostile
	case schema.Type.Includes("boolean"):
		return true
	case schema.Type.Includes("integer"), schema.Type.Includes("number"):
		return 1
	case schema.Type.Includes("array"):
		return []any{hostileValue(schema.Items.Value)}
	case schema.AdditionalProperties.Schema != nil:
		value := hostileValue(schema.AdditionalProperties.Schema.Value)
		return map[string]any{hostile: value, "pool": value} // `usage` looks for the second.
	}
	object := map[string]any{}
	for name, property := range schema.Properties {
		switch name {
		case "next": // There is one page.
		case "stdout", "stderr":
			object[name] = []byte(hostile) // The CLI asks for base64.
		default:
			object[name] = hostileValue(property.Value)
		}
	}
	return object
}

func TestNoReplyCanDriveTheTerminal(t *testing.T) {
	mux := http.NewServeMux()
	for path, item := range apitest.Document().Paths.Map() {
		for method, operation := range item.Operations() {
			for _, status := range []int{http.StatusOK, http.StatusCreated, http.StatusAccepted} {
				if reply := operation.Responses.Status(status); reply != nil && reply.Value.Content["application/json"] != nil {
					mux.HandleFunc(method+" "+path, func(w http.ResponseWriter, _ *http.Request) {
						httpio.Reply(w, status, hostileValue(reply.Value.Content["application/json"].Schema.Value))
					})
					break
				}
			}
		}
	}
	paddock := cliAgainst(t, mux.ServeHTTP)
	check := func(args string) string {
		output, _ := paddock(strings.Fields(args)...)
		assert.Contains(t, output, "EVIL", args)
		assert.NotContains(t, output, "\nFORGED", args)
		assert.False(t, strings.ContainsFunc(output, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }), "%s: %q", args, output)
		return output
	}
	for _, args := range []string{
		"pool list", "lease create", "lease list", "lease show l1", "lease fork l1", "lease pause l1", "lease resume l1",
		"lease renew l1", "lease reset l1", "lease egress l1", "lease connections l1",
		"snapshot create l1", "snapshot list", "snapshot show s1", "volume create v", "volume list",
		"template list", "template inspect t", "template prefetch t",
		"tenant list", "tenant inspect t", "token create t", "token list", "usage",
	} {
		check(args)
		check(args + " --json")
	}
	// Without --json a command's own streams pass as they are, as with ssh.
	var result struct{ Stdout string }
	require.NoError(t, json.Unmarshal([]byte(regexp.MustCompile(`(?s)\{.*\}`).FindString(check("lease exec --json l1 -- true"))), &result))
	require.Equal(t, hostile, result.Stdout)
}
