package strictjson

import (
	"bytes"
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
)

// errMismatch says that a JSON value does not fit its Go type.
var errMismatch = errors.New("the value does not fit")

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

// explain words the library's error for the author of text. open is as the decoding left it.
func explain(err error, text []byte, open stack) *Error {
	if e, ok := errors.AsType[*jsontext.SyntacticError](err); ok && errors.Is(e, jsontext.ErrDuplicateName) {
		key := e.JSONPointer.LastToken()
		return &Error{Path: open.path(e.JSONPointer.Parent()), Repeated: key, problem: fmt.Sprintf("%.100q is given twice", key)}
	}
	e, ok := errors.AsType[*json.SemanticError](err)
	switch {
	case !ok:
		return &Error{problem: fmt.Sprintf("%.200s", err)}
	case errors.Is(e, json.ErrUnknownName):
		return &Error{Path: open.path(e.JSONPointer.Parent()), problem: unknown(e.JSONPointer.LastToken(), e.GoType)}
	case e.Err == nil, errors.Is(e, errMismatch), errors.Is(e, strconv.ErrRange):
		problem := fmt.Sprintf("got %s where %s belongs", describeJSON(text[e.ByteOffset:]), describeType(open[len(open)-1]))
		return &Error{Path: open.path(e.JSONPointer), problem: problem}
	default:
		return &Error{Path: open.path(e.JSONPointer), problem: fmt.Sprintf("%.200s", strings.TrimPrefix(e.Err.Error(), "json: "))}
	}
}

func (s stack) path(pointer jsontext.Pointer) string {
	var path strings.Builder
	for depth, step := range slices.Collect(pointer.Tokens()) {
		switch {
		case depth >= len(s) || s[depth].Kind() == reflect.Struct:
			fmt.Fprintf(&path, ".%.100s", step)
		case s[depth].Kind() == reflect.Map:
			fmt.Fprintf(&path, "[%.100q]", step)
		default:
			fmt.Fprintf(&path, "[%.100s]", step)
		}
	}
	return path.String()
}

func unknown(key string, in reflect.Type) string {
	for _, field := range reflect.VisibleFields(in) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != key && strings.EqualFold(name, key) {
			return fmt.Sprintf("unknown field %q; write it as %q", key, name)
		}
	}
	return fmt.Sprintf("unknown field %.100q", key)
}

// describeJSON describes the value that text begins with.
func describeJSON(text []byte) string {
	token, _ := jsontext.NewDecoder(bytes.NewReader(text), options).ReadToken() // The text has been validated.
	switch token.Kind() {
	case '"':
		return "string"
	case '{':
		return "object"
	case '[':
		return "array"
	case '0':
		return fmt.Sprintf("number %.60s", token)
	default:
		return token.String()
	}
}

func describeType(t reflect.Type) string {
	switch kind := t.Kind(); {
	case kind == reflect.String, t == reflect.TypeFor[[]byte](), t == reflect.TypeFor[time.Time]():
		return "a string"
	case kind == reflect.Bool:
		return "true or false"
	case kind == reflect.Slice:
		return "an array"
	case kind == reflect.Map, kind == reflect.Struct:
		return "an object"
	case kind == reflect.Float32, kind == reflect.Float64, kind == reflect.Interface:
		return "a number within range"
	default:
		return "a whole number within range"
	}
}

// malformed says why text is not JSON.
func malformed(name string, text []byte) error {
	decoder := jsonv1.NewDecoder(bytes.NewReader(text))
	err := decoder.Decode(&struct{}{})
	if err == nil {
		return fmt.Errorf("%s goes on after its JSON object, at byte %d", name, decoder.InputOffset())
	}
	if e, ok := errors.AsType[*jsonv1.SyntaxError](err); ok {
		return fmt.Errorf("%s is not JSON: %w, at byte %d", name, e, e.Offset)
	}
	return fmt.Errorf("%s ends in the middle of its JSON object", name)
}
