package strictjson

import (
	"fmt"
	"reflect"
	"strings"
)

// Error is a mistake in a JSON value.
type Error struct {
	// Path leads to the mistake, like .tty.rows, [2] or .env["HOME"]. It is empty for the value itself.
	Path string
	// Repeated is the key that was given twice, if that is the mistake.
	Repeated string

	problem string
}

func (e *Error) Error() string {
	if e.Path == "" {
		return e.problem
	}
	return strings.TrimPrefix(e.Path, ".") + ": " + e.problem
}

// under puts a step in front of the path.
func (e *Error) under(format string, step any) *Error {
	e.Path = fmt.Sprintf(format, step) + e.Path
	return e
}

func repeated(key string) *Error {
	return &Error{Repeated: key, problem: fmt.Sprintf("%.100q is given twice", key)}
}

func mismatch(text []byte, want reflect.Type) *Error {
	var got string
	switch text[0] {
	case '"':
		got = "string"
	case '{':
		got = "object"
	case '[':
		got = "array"
	case 't', 'f', 'n':
		got = string(text)
	default:
		got = fmt.Sprintf("number %.60s", text)
	}
	return &Error{problem: fmt.Sprintf("got %s where %s belongs", got, describe(want))}
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "an array"
	case reflect.Map, reflect.Struct:
		return "an object"
	case reflect.Float32, reflect.Float64:
		return "a number within range"
	default:
		return "a whole number within range"
	}
}
