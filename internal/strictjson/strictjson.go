// Package strictjson decodes the JSON of requests and task files. It refuses what encoding/json would
// read as something else than was meant: an unknown or repeated key, a key in the wrong case, and a null
// in a list or a map. It takes a whole number in any notation, such as 1e6 or 1000000.0.
//
// encoding/json/v2 does the decoding. This package adds the rules on nulls and numbers, and words the errors.
package strictjson

import (
	"bytes"
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"unicode/utf8"
)

// ErrNotUTF8 refuses bytes that encoding/json would replace, and so run a command other than the one sent.
var ErrNotUTF8 = errors.New("not UTF-8")

// options read every type in the form in which encoding/json writes it, but are strict about keys.
var options = json.JoinOptions(
	jsonv1.DefaultOptionsV1(),
	jsonv1.ReportErrorsWithLegacySemantics(false),
	json.MatchCaseInsensitiveNames(false),
	json.RejectUnknownMembers(true),
	jsontext.AllowDuplicateNames(false),
)

// Decode fills the zero value that into points at. A null for a field leaves the field out.
// Every error is an *Error.
func Decode(text []byte, into any) error {
	if !utf8.Valid(text) || !jsonv1.Valid(text) {
		return &Error{problem: "it is not JSON in UTF-8"}
	}
	return decode(text, into)
}

// DecodeObject is Decode for a whole document, which must be one object and may have a byte order mark.
// A blank one reads as {}. Errors in its syntax call it by name, such as "the body".
func DecodeObject(name string, text []byte, into any) error {
	text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff")))
	switch {
	case len(text) == 0:
		return nil
	case !utf8.Valid(text):
		return fmt.Errorf("%s is %w", name, ErrNotUTF8)
	case text[0] != '{':
		return fmt.Errorf("%s must be a JSON object, but it starts with %.20q", name, text)
	case !jsonv1.Valid(text):
		return malformed(name, text)
	}
	return decode(text, into)
}

// decode takes valid JSON.
func decode(text []byte, into any) error {
	var open stack
	if err := json.Unmarshal(text, into, options, json.WithUnmarshalers(json.UnmarshalFromFunc(open.visit))); err != nil {
		return explain(err, text, open)
	}
	return nil
}

// stack has the Go types of the value that is being decoded and of those around it, the outermost first.
// It tells a struct from a map, which look the same in JSON.
type stack []reflect.Type

// visit is called before each value is decoded. With errors.ErrUnsupported it leaves the value to the library.
func (s *stack) visit(decoder *jsontext.Decoder, into any) error {
	v, depth := reflect.ValueOf(into).Elem(), decoder.StackDepth()
	*s = append((*s)[:depth], v.Type())
	isElement := depth > 0 && (*s)[depth-1].Kind() != reflect.Struct
	switch kind := decoder.PeekKind(); {
	case kind == 'n' && isElement && !nullable(v.Kind()):
		return errMismatch
	case kind == '0' && (v.CanInt() || v.CanUint()):
		number, err := decoder.ReadToken()
		if err == nil && setWhole(v, number.String()) != nil {
			return errMismatch
		}
		return err
	default:
		return errors.ErrUnsupported
	}
}

// nullable says whether Go would ever write a null for a value of this kind.
func nullable(kind reflect.Kind) bool {
	return kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.Map || kind == reflect.Interface
}

// setWhole sets an integer of any size from a JSON number.
func setWhole(v reflect.Value, number string) error {
	// From 2^53 on, a float may have been rounded.
	if f, err := strconv.ParseFloat(number, 64); err == nil && f == math.Trunc(f) && math.Abs(f) < 1<<53 {
		number = strconv.FormatInt(int64(f), 10)
	}
	if v.CanInt() {
		n, err := strconv.ParseInt(number, 10, v.Type().Bits())
		v.SetInt(n)
		return err
	}
	n, err := strconv.ParseUint(number, 10, v.Type().Bits())
	v.SetUint(n)
	return err
}
