package require_test

import (
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

type recorder struct{ failure string }

func (r *recorder) Fatalf(format string, args ...any) { r.failure = fmt.Sprintf(format, args...) }

// An assertion that could not fail would let every runtime pass.
func TestEachAssertionFailsOnlyWhenItShould(t *testing.T) {
	dir := t.TempDir()
	wrapped := fmt.Errorf("read: %w", io.EOF)
	for name, try := range map[string]func(r require.T, good bool){
		"True":          func(r require.T, good bool) { require.True(r, good) },
		"NoError":       func(r require.T, good bool) { require.NoError(r, pick(good, nil, wrapped)) },
		"Error":         func(r require.T, good bool) { require.Error(r, pick(good, wrapped, nil)) },
		"ErrorIs":       func(r require.T, good bool) { require.ErrorIs(r, wrapped, pick(good, io.EOF, io.ErrShortWrite)) },
		"ErrorContains": func(r require.T, good bool) { require.ErrorContains(r, pick(good, wrapped, nil), "read") },
		"Equal":         func(r require.T, good bool) { require.Equal(r, []int{1}, []int{pick(good, 1, 2)}) },
		"Zero":          func(r require.T, good bool) { require.Zero(r, struct{ n []int }{pick(good, nil, []int{0})}) },
		"NotZero":       func(r require.T, good bool) { require.NotZero(r, pick(good, "x", "")) },
		"Empty":         func(r require.T, good bool) { require.Empty(r, pick(good, nil, map[int]int{1: 1})) },
		"Contains":      func(r require.T, good bool) { require.Contains(r, "abc", pick(good, "b", "abcd")) },
		"NotContains":   func(r require.T, good bool) { require.NotContains(r, "abc", pick(good, "abcd", "b")) },
		"Less":          func(r require.T, good bool) { require.Less(r, 1, pick(good, 2, 1)) },
		"LessOrEqual":   func(r require.T, good bool) { require.LessOrEqual(r, 1, pick(good, 1, 0)) },
		"Between, low":  func(r require.T, good bool) { require.Between(r, pick(good, 1, 0), 1, 3) },
		"Between, high": func(r require.T, good bool) { require.Between(r, pick(good, 3, 4), 1, 3) },
		"Absent":        func(r require.T, good bool) { require.Absent(r, pick(good, dir+"/none", dir)) },
	} {
		var r recorder
		try(&r, true)
		assert.Empty(t, r.failure, name)
		try(&r, false)
		assert.Contains(t, r.failure, "at require_test.go:", name)
	}
}

func pick[V any](first bool, a, b V) V {
	if first {
		return a
	}
	return b
}

func TestFailureHasTheNote(t *testing.T) {
	var r recorder
	require.Equal(&r, 1, 2, "100% of it")
	assert.Contains(t, r.failure, "got 2, want 1\n100% of it\n")
	require.Equal(&r, 1, 2, "process %d", 7)
	assert.Contains(t, r.failure, "\nprocess 7\n")
}
