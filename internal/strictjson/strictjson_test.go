package strictjson_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/strictjson"
)

func agrees[T any](t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text, err := json.MarshalIndent(rapid.Make[T]().Draw(t, "value"), "", rapid.SampledFrom([]string{"", "\t\r "}).Draw(t, "indent"))
		require.NoError(t, err)
		var want, got T
		require.NoError(t, json.Unmarshal(text, &want))
		require.NoError(t, strictjson.Decode(text, &got))
		require.Equal(t, want, got)
	})
}

func TestWhatGoWritesIsReadAsGoReadsIt(t *testing.T) {
	agrees[api.ExecRequest](t)
	agrees[api.ProcessRequest](t)
	agrees[api.GroupRequest](t)
	agrees[api.TemplateRequest](t)
	agrees[nodeapi.PrefetchRequest](t)
	agrees[struct {
		Bytes  []byte
		Nested map[string][]*struct{ N uint64 }
	}](t)
}

func TestWholeNumbersInAnyNotation(t *testing.T) {
	for text, want := range map[string]int64{
		"1000000.0": 1e6, "1e6": 1e6, "1E+06": 1e6, "2.50e1": 25, "-0.0": 0, "-3.0": -3, "9007199254740993": 1<<53 + 1,
	} {
		var got int64
		require.NoError(t, strictjson.Decode([]byte(text), &got), text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"1.5", "1e-1", "1e19", "1e999999999", "9007199254740993.0", "9223372036854775808", `"1"`, "true", "[1]"} {
		require.ErrorContains(t, strictjson.Decode([]byte(text), new(int64)), "whole number", text)
	}
	for _, text := range []string{"-1.0", "65536.0"} {
		require.ErrorContains(t, strictjson.Decode([]byte(text), new(uint16)), "within range", text)
	}
}

func TestTextThatIsNotJSONIsRefused(t *testing.T) {
	const whole = `{"a": [1, 2], "b\"": []}`
	var got map[string][]int
	require.NoError(t, strictjson.Decode([]byte(" "+whole+"\n"), &got))
	require.Equal(t, []int{1, 2}, got["a"])
	for cut := range len(whole) {
		for _, text := range []string{whole[:cut], whole[:cut] + "\xff" + whole[cut:]} {
			require.ErrorContains(t, strictjson.Decode([]byte(text), new(map[string][]int)), "not JSON", text)
		}
	}
}

func TestMistakesAreWordedWithTheirPath(t *testing.T) {
	for text, want := range map[string]string{
		`{"l": [{}, {"m": {"a/b~": null}}]}`: `l[1].m["a/b~"]: got null where a string belongs`,
		`{"l": [ null ]}`:                    `l[0]: got null where an object belongs`,
		`{"l": [{"T": ""}]}`:                 `l[0]: unknown field "T"; write it as "t"`,
		`{"": 1}`:                            `unknown field ""`,
		`{"l": [{"t": "", "t": ""}]}`:        `l[0]: "t" is given twice`,
		`{"m": {"0": "", "0": ""}}`:          `m: "0" is given twice`,
		`{"t" : -1.50}`:                      `t: got number -1.50 where a string belongs`,
		`{"f": "true"}`:                      `f: got string where true or false belongs`,
		`{"s": 256}`:                         `s: got number 256 where a whole number within range belongs`,
		`{"w": {}}`:                          `w: got object where a whole number within range belongs`,
		`{"n": 1e999}`:                       `n: got number 1e999 where a number within range belongs`,
		`{"m": [1]}`:                         `m: got array where an object belongs`,
		`{"m": "\ud800"}`:                    `m: got string where an object belongs`,
		`{"l": false}`:                       `l: got false where an array belongs`,
		`{"b": 1}`:                           `b: got number 1 where a string belongs`,
		`{"b": "?"}`:                         `b: illegal base64 data at input byte 0`,
	} {
		require.EqualError(t, strictjson.Decode([]byte(text), new(everyKind)), want, text)
	}
}

func TestANullLeavesAFieldOut(t *testing.T) {
	var got everyKind
	require.NoError(t, strictjson.Decode([]byte(`{"t": null, "w": null, "m": null, "l": [{"f": null}]}`), &got))
	require.Equal(t, everyKind{List: []everyKind{{}}}, got)
}

func TestADurationIsReadAsNanoseconds(t *testing.T) {
	var got nodeapi.Saved
	require.NoError(t, strictjson.Decode([]byte(`{"ttl": 1e9, "left": null}`), &got))
	require.EqualValues(t, 1e9, got.TTL)
}
