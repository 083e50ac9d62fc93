// Package require has the assertions of the conformance checks. They work as testify's do, which
// the checks cannot use because `paddock doctor` runs them, and shipped programs link no test library.
//
// A failed assertion ends the check. Its note is any value, or a format and its arguments.
package require

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
)

// T is the check that an assertion fails.
type T interface {
	Fatalf(format string, args ...any)
}

// check fails t unless ok, with the problem, the note and the calls that led there.
func check(t T, ok bool, note []any, format string, args ...any) {
	if ok {
		return
	}
	lines := []string{fmt.Sprintf("%.4000s", fmt.Sprintf(format, args...))}
	if len(note) == 1 {
		lines = append(lines, fmt.Sprint(note[0]))
	} else if len(note) > 1 {
		lines = append(lines, fmt.Sprintf(fmt.Sprint(note[0]), note[1:]...))
	}
	const mostCalls = 6
	for depth := 2; depth < 2+mostCalls; depth++ {
		if _, file, line, ok := runtime.Caller(depth); ok && strings.HasSuffix(file, ".go") {
			lines = append(lines, fmt.Sprintf("\tat %s:%d", filepath.Base(file), line))
		}
	}
	t.Fatalf("%s", strings.Join(lines, "\n"))
}

// True requires a condition to hold.
func True(t T, condition bool, note ...any) { check(t, condition, note, "a condition does not hold") }

// NoError requires err to be nil.
func NoError(t T, err error, note ...any) { check(t, err == nil, note, "unexpected error: %v", err) }

// Error requires err not to be nil.
func Error(t T, err error, note ...any) { check(t, err != nil, note, "got no error, want one") }

// ErrorIs requires err to wrap want.
func ErrorIs(t T, err, want error, note ...any) {
	check(t, errors.Is(err, want), note, "got the error %v, want %v", err, want)
}

// ErrorContains requires an error whose message contains part.
func ErrorContains(t T, err error, part string) {
	check(t, err != nil && strings.Contains(err.Error(), part), nil, "got the error %v, want one with %q", err, part)
}

// Equal requires two values to be deeply equal.
func Equal[V any](t T, want, got V, note ...any) {
	check(t, reflect.DeepEqual(want, got), note, "got %#v, want %#v", got, want)
}

// Zero requires the zero value of a type.
func Zero[V any](t T, got V, note ...any) {
	check(t, reflect.ValueOf(&got).Elem().IsZero(), note, "got %#v, want the zero value", got)
}

// NotZero requires any value but the zero value of a type.
func NotZero[V any](t T, got V, note ...any) {
	check(t, !reflect.ValueOf(&got).Elem().IsZero(), note, "got the zero value, want another")
}

// Empty requires a string, slice or map of length 0.
func Empty(t T, got any, note ...any) {
	check(t, reflect.ValueOf(got).Len() == 0, note, "got %v, want nothing", got)
}

// Contains requires text to contain part.
func Contains(t T, text, part string) {
	check(t, strings.Contains(text, part), nil, "%q is missing from %q", part, text)
}

// NotContains requires text not to contain part.
func NotContains(t T, text, part string, note ...any) {
	check(t, !strings.Contains(text, part), note, "%q is in %q", part, text)
}

// Less requires a < b.
func Less[V cmp.Ordered](t T, a, b V, note ...any) {
	check(t, a < b, note, "%v is not less than %v", a, b)
}

// LessOrEqual requires a <= b.
func LessOrEqual[V cmp.Ordered](t T, a, b V) { check(t, a <= b, nil, "%v is greater than %v", a, b) }

// Between requires least <= got <= most.
func Between[V cmp.Ordered](t T, got, least, most V) {
	check(t, least <= got && got <= most, nil, "got %v, want %v to %v", got, least, most)
}

// Absent requires that nothing exists at path.
func Absent(t T, path string) {
	_, err := os.Lstat(path)
	check(t, errors.Is(err, fs.ErrNotExist), nil, "%s should not exist", path)
}
