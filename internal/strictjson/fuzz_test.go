package strictjson_test

import (
	"bytes"
	"encoding/json"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/strictjson"
)

// everyKind has short keys, which a fuzzer can hit.
type everyKind struct {
	Text   string            `json:"t"`
	Flag   bool              `json:"f"`
	Whole  int64             `json:"w"`
	Small  uint8             `json:"s"`
	Number *float64          `json:"n"`
	Bytes  []byte            `json:"b"`
	Map    map[string]string `json:"m"`
	List   []everyKind       `json:"l"`
	Any    any               `json:"a"`
}

// FuzzDecode reads what it takes as encoding/json does, and takes what that writes of it.
func FuzzDecode(f *testing.F) {
	f.Add([]byte(`{"t": "a\"\\\u00e9]", "f": true, "w": -9007199254740993, "n": 1.5, "b": "YQ==", "m": {"}": ""}, "l": [{"a": [1, {}]}, {"n": null}]}`))
	f.Add([]byte(`{"s":2.55e2,"l":[]}`))
	f.Add([]byte(`{"m":{"a":"","\u0061":""},"T":0}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if text = bytes.TrimSpace(text); !json.Valid(text) || !utf8.Valid(text) {
			return
		}
		var got, lenient, again everyKind
		if err := strictjson.Decode(text, &got); err != nil {
			require.ErrorAs(t, err, new(*strictjson.Error))
			return
		}
		if json.Unmarshal(text, &lenient) == nil { // it takes no 1e2 for a whole number
			require.Equal(t, lenient, got)
		}
		written, err := json.Marshal(got)
		require.NoError(t, err)
		require.NoError(t, strictjson.Decode(written, &again))
		require.Equal(t, got, again)
	})
}
