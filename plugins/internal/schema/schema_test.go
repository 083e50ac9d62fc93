package schema_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/plugins/internal/schema"
)

type rule struct {
	Hosts []string `msgpack:"hosts"`
	Port  int      `msgpack:"port"`
}

type Embedded struct {
	Rules []rule `msgpack:"rule"`
}

type config struct {
	Name     string  `msgpack:"name"`
	Count    int     `msgpack:"count"`
	Ratio    float64 `msgpack:"ratio"`
	Loud     bool    `msgpack:"loud"`
	Main     rule    `msgpack:"main"`
	Optional *rule   `msgpack:"optional"`
	Hidden   string  `msgpack:"-"`
	Embedded
}

type object = map[string]any

func TestOf(t *testing.T) {
	members := schema.Of[config](map[string]string{"count": "16"}).GetObject().GetMembers()
	require.Len(t, members, 7)
	require.Equal(t, "string", members["name"].GetAttr().GetType())
	require.Equal(t, "number", members["ratio"].GetAttr().GetType())
	require.Equal(t, "bool", members["loud"].GetAttr().GetType())
	require.Equal(t, "count", members["count"].GetDefault().GetPrimary().GetAttr().GetName())
	require.Equal(t, "16", members["count"].GetDefault().GetFallback().GetLiteral().GetExpression())
	require.Equal(t, "optional", members["optional"].GetBlock().GetName())
	require.Equal(t, "list(string)", members["main"].GetBlock().GetNested().GetObject().GetMembers()["hosts"].GetAttr().GetType())
	require.Len(t, members["rule"].GetBlockList().GetNested().GetObject().GetMembers(), 2)
}

func TestDecodeReadsBackAnyConfig(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := rapid.Make[config]().Draw(t, "config")
		want.Hidden = ""
		data, err := msgpack.Marshal(want)
		require.NoError(t, err)
		got, err := schema.Decode[config](data)
		require.NoError(t, err)
		require.Equal(t, want, got)
	})
}

func TestDecodeLeavesAbsentSettingsZero(t *testing.T) {
	nulls, err := msgpack.Marshal(object{"name": nil, "count": nil, "main": nil, "optional": nil})
	require.NoError(t, err)
	for _, data := range [][]byte{nil, nulls} {
		got, err := schema.Decode[config](data)
		require.NoError(t, err)
		require.Zero(t, got)
	}
}

func TestDecodeNamesTheSetting(t *testing.T) {
	for want, blocks := range map[string][]object{
		"count must be a whole number":        {{"count": 1.5}, {"count": uint64(math.MaxUint64)}, {"count": "1e400"}},
		"ratio must be a finite number":       {{"ratio": math.Inf(1)}, {"ratio": "1e400"}},
		"name must be a string":               {{"name": 7}},
		"main must be a block":                {{"main": "x"}},
		"main.hosts must be a list":           {{"main": object{"hosts": "x"}}},
		"main.hosts[1] must not be null":      {{"main": object{"hosts": []any{"a", nil}}}},
		"rule[1].port must be a whole number": {{"rule": []object{{"port": 1}, {"port": 0.1}}}},
	} {
		for _, block := range blocks {
			data, err := msgpack.Marshal(block)
			require.NoError(t, err)
			_, err = schema.Decode[config](data)
			require.ErrorContains(t, err, want)
		}
	}
}
