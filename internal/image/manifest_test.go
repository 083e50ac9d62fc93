package image_test

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
)

func TestManifestEncodingIsFixed(t *testing.T) {
	n := newNode(t, 0)
	full := n.manifest(layer{}, layer{})
	full.Env, full.User, full.WorkDir = []string{"A=b"}, "u", "/w"
	full.Shell, full.Entrypoint, full.Cmd = []string{"s"}, []string{"e"}, []string{"c"}
	full.Start, full.Ready, full.ReadyTimeoutSeconds = "go", "ok", 3
	const empty = `{"digest":"sha256:5f70bf18a086007016e948b04aed3b82103a36bea41755b6cddfaf10ace3c6ef","size":1024}`
	for encoded, m := range map[string]image.Manifest{
		`{"version":1}`: {Env: []string{}},
		`{"version":1,"layers":[` + empty + `,` + empty + `],"env":["A=b"],"user":"u","workdir":"/w","shell":["s"],` +
			`"entrypoint":["e"],"cmd":["c"],"start":"go","ready":"ok","ready_timeout_seconds":3}`: full,
	} {
		digest, err := m.Save(t.Context(), n.store)
		require.NoError(t, err)
		require.Equal(t, fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(encoded))), digest)
	}
	digest, _ := full.Save(t.Context(), n.store)
	loaded, err := image.Load(t.Context(), n.store, digest)
	require.NoError(t, err)
	full.Version = image.Version
	require.Equal(t, full, loaded)
	require.Equal(t, []string{full.Layers[0].Digest}, loaded.Blobs())
}

func TestBadManifests(t *testing.T) {
	n := newNode(t, 0)
	good := n.manifest(layer{}).Layers
	for want, m := range map[string]image.Manifest{
		"version 2":             {Version: 2},
		"257 layers":            {Layers: slices.Repeat(good, 257)},
		"not a digest":          {Layers: []image.Layer{{Digest: "sha256:../x"}}},
		"1024 bytes, not 5":     {Layers: []image.Layer{{Digest: good[0].Digest, Size: 5}}},
		"its layers have":       {Layers: slices.Repeat([]image.Layer{{Digest: good[0].Digest, Size: image.MaxLayerBytes}}, 3)},
		"not NAME=value":        {Env: []string{"=x"}},
		"cmd must be UTF-8":     {Cmd: []string{"\xff"}},
		"user must be UTF-8":    {User: "a\x00"},
		"its manifest has":      {Start: strings.Repeat("x", image.MaxManifestBytes)},
		"ready_timeout_seconds": {ReadyTimeoutSeconds: -1},
	} {
		_, err := m.Save(t.Context(), n.store)
		require.ErrorIs(t, err, image.ErrInvalid)
		require.ErrorContains(t, err, want)
	}
	_, err := image.Manifest{Layers: []image.Layer{{Digest: "sha256:" + strings.Repeat("0", 64)}}}.Save(t.Context(), n.store)
	require.ErrorIs(t, err, store.ErrNotFound)

	for _, content := range []string{"", "{}", "null", `{"version":2}`, `{"version":1,"new":1}`, `{"version":1}` + strings.Repeat(" ", 2<<20)} {
		blob, err := n.store.Put(t.Context(), strings.NewReader(content))
		require.NoError(t, err)
		_, err = image.Load(t.Context(), n.store, blob.Digest)
		require.ErrorIs(t, err, image.ErrInvalid)
	}
}
