// Package strictjson decodes the JSON of requests and task files. It refuses what encoding/json would
// read as something else than was meant: an unknown or repeated key, a key in the wrong case, and a null
// in a list or a map. It takes a whole number in any notation, such as 1e6 or 1000000.0.
package strictjson

import (
	"bytes"
	"cmp"
	"encoding"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"
)

// Decode fills the zero value that into points at. A null for a field leaves the field out.
// Every error is an *Error.
func Decode(text []byte, into any) error {
	if !utf8.Valid(text) || !json.Valid(text) {
		return &Error{problem: "it is not JSON in UTF-8"}
	}
	if err := decode(bytes.TrimSpace(text), reflect.ValueOf(into).Elem()); err != nil {
		return err
	}
	return nil
}

// decode takes valid JSON with no space around it.
func decode(text []byte, v reflect.Value) *Error {
	switch into := v.Addr().Interface(); into.(type) {
	case json.Unmarshaler, encoding.TextUnmarshaler, *[]byte, *any:
		if err := json.Unmarshal(text, into); err != nil {
			return &Error{problem: fmt.Sprintf("%.200s", strings.TrimPrefix(err.Error(), "json: "))}
		}
		return nil
	}
	switch kind, first := v.Kind(), text[0]; {
	case first == 'n':
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		return decode(text, v.Elem())
	case kind == reflect.Struct && first == '{':
		return decodeStruct(text, v)
	case kind == reflect.Map && first == '{':
		return decodeMap(text, v)
	case kind == reflect.Slice && first == '[':
		return decodeSlice(text, v)
	case kind == reflect.String && first == '"':
		v.SetString(unquote(text))
	case kind == reflect.Bool && (first == 't' || first == 'f'):
		v.SetBool(first == 't')
	case !setNumber(string(text), v):
		return mismatch(text, v.Type())
	}
	return nil
}

func decodeStruct(text []byte, v reflect.Value) *Error {
	fields := fieldsOf(v.Type())
	seen := make([]bool, len(fields))
	for key, value := range Members(text) {
		i := slices.IndexFunc(fields, func(f field) bool { return f.name == key })
		if i < 0 {
			return unknown(key, fields)
		}
		if seen[i] {
			return repeated(key)
		}
		seen[i] = true
		if err := decode(value, v.FieldByIndex(fields[i].index)); err != nil {
			return err.under(".%s", key)
		}
	}
	return nil
}

func unknown(key string, fields []field) *Error {
	problem := fmt.Sprintf("unknown field %.100q", key)
	if i := slices.IndexFunc(fields, func(f field) bool { return strings.EqualFold(f.name, key) }); i >= 0 {
		problem += fmt.Sprintf("; write it as %q", fields[i].name)
	}
	return &Error{problem: problem}
}

// decodeMap fills a map whose keys are strings.
func decodeMap(text []byte, v reflect.Value) *Error {
	v.Set(reflect.MakeMap(v.Type()))
	for name, value := range Members(text) {
		key, element := reflect.ValueOf(name).Convert(v.Type().Key()), reflect.New(v.Type().Elem()).Elem()
		if v.MapIndex(key).IsValid() {
			return repeated(name)
		}
		if err := decodeElement(value, element); err != nil {
			return err.under("[%.100q]", name)
		}
		v.SetMapIndex(key, element)
	}
	return nil
}

func decodeSlice(text []byte, v reflect.Value) *Error {
	v.Set(reflect.MakeSlice(v.Type(), 0, 0)) // [] is not the same as no list.
	for _, value := range Members(text) {
		i := v.Len()
		v.Grow(1)
		v.SetLen(i + 1)
		if err := decodeElement(value, v.Index(i)); err != nil {
			return err.under("[%d]", i)
		}
	}
	return nil
}

// decodeElement takes a null only where Go would write one.
func decodeElement(text []byte, v reflect.Value) *Error {
	switch v.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map, reflect.Interface:
	default:
		if text[0] == 'n' {
			return mismatch(text, v.Type())
		}
	}
	return decode(text, v)
}

// setNumber reports whether text is a number that v can hold.
func setNumber(text string, v reflect.Value) bool {
	f, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return false
	}
	// From 2^53 on, a float may have been rounded.
	if f == math.Trunc(f) && math.Abs(f) < 1<<53 {
		text = strconv.FormatInt(int64(f), 10)
	}
	switch {
	case v.CanFloat():
		v.SetFloat(f)
		return !v.OverflowFloat(f)
	case v.CanInt():
		n, err := strconv.ParseInt(text, 10, v.Type().Bits())
		v.SetInt(n)
		return err == nil
	case v.CanUint():
		n, err := strconv.ParseUint(text, 10, v.Type().Bits())
		v.SetUint(n)
		return err == nil
	default:
		return false
	}
}

// field is a field of a struct, or of a struct that it embeds by value.
type field struct {
	name  string
	index []int
}

// knownFields maps a reflect.Type to its []field.
var knownFields sync.Map

// fieldsOf lists a struct's own fields first, so that they hide embedded ones of the same name.
func fieldsOf(t reflect.Type) []field {
	known, _ := knownFields.Load(t)
	if fields, ok := known.([]field); ok {
		return fields
	}
	var own, embedded []field
	for f := range t.Fields() {
		switch name, _, _ := strings.Cut(f.Tag.Get("json"), ","); {
		case name == "" && f.Anonymous && f.Type.Kind() == reflect.Struct:
			for _, inner := range fieldsOf(f.Type) {
				embedded = append(embedded, field{inner.name, slices.Concat(f.Index, inner.index)})
			}
		case name != "-" && f.IsExported():
			own = append(own, field{cmp.Or(name, f.Name), f.Index})
		}
	}
	fields := slices.Concat(own, embedded)
	knownFields.Store(t, fields)
	return fields
}
