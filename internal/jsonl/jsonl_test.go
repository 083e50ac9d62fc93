package jsonl_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/paddock-rl/paddock/internal/jsonl"
)

func TestLinesKeepTheirNumbers(t *testing.T) {
	want := []jsonl.Line{{Number: 2, Text: []byte(`{"a":"é"}`)}, {Number: 4, Text: []byte("{}")}}
	for _, newline := range []string{"\n", "\r\n", "\r"} {
		text := strings.Join([]string{"", ` {"a":"é"}`, "\t", "\ufeff{}", "\x1a"}, newline)
		wide, err := unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM).NewEncoder().String(text)
		require.NoError(t, err)
		for _, saved := range []string{text, "\ufeff" + text, wide} {
			lines, err := jsonl.Read(strings.NewReader(saved))
			require.NoError(t, err)
			require.Equal(t, want, lines)
		}
	}
}

func TestDecodeNamesTheFirstMistakeAndReadsOn(t *testing.T) {
	type Inner struct {
		List []string `json:"list"`
	}
	for fields, says := range map[string]string{
		`"List":[]`:             `unknown field "List": the fields are list, size, name`,
		`"size":1e3,"list":[1]`: "list[0]: got number 1",
		`"Line":1`:              `unknown field "Line"`,
		`"size":1,"size":1`:     "given twice",
		`"size":"1","list":1`:   `"size" must be a count of bytes, not "1"`,
		`"list":["a",null]`:     "list[1]: got null",
		"\"list\":[\"\xff\"]":   "not UTF-8",
	} {
		var into struct {
			Inner
			Line int
			Size int    `json:"size" want:"a count of bytes"`
			Name string `json:"name,omitempty"`
		}
		require.ErrorContains(t, jsonl.Line{Text: []byte("{" + fields + `,"name":"n"}`)}.Decode(&into), says)
		require.Equal(t, "n", into.Name)
	}
}
