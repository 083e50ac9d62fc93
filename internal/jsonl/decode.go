package jsonl

import (
	"bytes"
	"cmp"
	"encoding/json"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"iter"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/internal/strictjson"
)

// Decode fills the struct that into points at, by the rules of package strictjson. It reads on after
// a bad field, so that the caller can name the line.
//
// Only fields with a json tag are read. A want tag tells the user what a field of an unusual type takes.
func (l Line) Decode(into any) error {
	if !bytes.HasPrefix(l.Text, []byte("{")) {
		return errors.New("not a JSON object: the file must have one object a line, with no [ ] around them")
	}
	if err := json.Unmarshal(l.Text, &struct{}{}); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return fmt.Errorf("not valid JSON at byte %d: %w; each object takes exactly one line", syntax.Offset, err)
		}
		return err
	}
	t := newTarget(into)
	var first error
	for key, value := range members(l.Text) {
		first = cmp.Or(first, t.set(key, value))
	}
	return first
}

// members yields the keys and values of a valid JSON object in order, repeated keys included.
func members(object []byte) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		// The object is valid, so no read fails.
		decoder := jsontext.NewDecoder(bytes.NewReader(object), json.DefaultOptionsV1())
		_, _ = decoder.ReadToken()
		for decoder.PeekKind() == '"' {
			token, _ := decoder.ReadToken()
			key := token.String()
			value, _ := decoder.ReadValue()
			if !yield(key, value) {
				return
			}
		}
	}
}

// target is a struct, and its fields in order with the names that a file gives them.
type target struct {
	value  reflect.Value
	names  []string
	fields []reflect.StructField
	seen   map[string]bool
}

func newTarget(into any) target {
	t := target{value: reflect.ValueOf(into).Elem(), seen: map[string]bool{}}
	for _, field := range reflect.VisibleFields(t.value.Type()) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != "-" {
			t.names, t.fields = append(t.names, name), append(t.fields, field)
		}
	}
	return t
}

func (t target) set(key string, value []byte) error {
	index := slices.Index(t.names, key)
	switch {
	case index < 0:
		return fmt.Errorf("unknown field %.100q: the fields are %s", key, strings.Join(t.names, ", "))
	case t.seen[key]:
		return fmt.Errorf("field %q is given twice", key)
	case !utf8.Valid(value):
		return fmt.Errorf("field %q is not UTF-8: save the file as UTF-8", key)
	}
	t.seen[key] = true
	field := t.value.FieldByIndex(t.fields[index].Index).Addr().Interface()
	mistake, bad := errors.AsType[*strictjson.Error](strictjson.Decode(value, field))
	want := cmp.Or(t.fields[index].Tag.Get("want"), describe(field))
	switch {
	case !bad:
		return nil
	case mistake.Repeated != "":
		return fmt.Errorf("field %q has %.100q twice", key+mistake.Path, mistake.Repeated)
	case mistake.Path != "":
		mistake.Path = key + mistake.Path
		return fmt.Errorf("field %q must be %s; %w", key, want, mistake)
	default:
		return fmt.Errorf("field %q must be %s, not %.60s", key, want, value)
	}
}

func describe(field any) string {
	switch field.(type) {
	case *bool:
		return "true or false"
	case *int:
		return "a whole number"
	case **float64:
		return "a number"
	case *[]string:
		return "a list of strings"
	case *map[string]string:
		return "an object whose values are strings"
	default:
		return "a string"
	}
}
