package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const document = "../../../api/openapi.yaml"

func TestTableIsThatOfTheDocument(t *testing.T) {
	want, err := generate(document)
	require.NoError(t, err)
	got, err := os.ReadFile("../table.go")
	require.NoError(t, err)
	require.Equal(t, string(want), string(got), "run go generate ./internal/routes")
}

func TestNoRouteIsPublicByOversight(t *testing.T) {
	text, err := os.ReadFile(document)
	require.NoError(t, err)
	changed := filepath.Join(t.TempDir(), "openapi.yaml")
	require.NoError(t, os.WriteFile(changed, []byte(strings.Replace(string(text), "{scope: read}", "{}", 1)), 0o600))
	_, err = generate(changed)
	require.ErrorContains(t, err, "GET /v1/pools needs")
}
