// Package jsonl reads files that hold one JSON object a line, however an editor or a shell saved them.
package jsonl

import (
	"bytes"
	"cmp"
	"encoding/json"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"iter"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"github.com/paddock-rl/paddock/internal/strictjson"
)

// Line is a line that is not blank, less the space around it.
type Line struct {
	// Number counts from 1, as an editor does.
	Number int
	Text   []byte
}

// Read splits a file in UTF-8 or UTF-16 into lines, which may end in LF, CRLF or CR.
func Read(r io.Reader) ([]Line, error) {
	text, err := io.ReadAll(r)
	if err != nil {
		return nil, err
	}
	if bytes.HasPrefix(text, []byte("\x1f\x8b")) {
		return nil, errors.New("the file is compressed: unpack it with gunzip first")
	}
	if text, err = fromUTF16(text); err != nil {
		return nil, err
	}
	newline := []byte("\n")
	if !bytes.Contains(text, newline) {
		newline = []byte("\r")
	}
	var lines []Line
	for i, line := range bytes.Split(text, newline) {
		// Joining files leaves byte order marks in the middle; DOS tools end a file with Ctrl-Z.
		line = bytes.Trim(line, " \t\r\ufeff\u00a0\x1a")
		if len(line) > 0 {
			lines = append(lines, Line{Number: i + 1, Text: line})
		}
	}
	return lines, nil
}

// fromUTF16 converts text if it is UTF-16. Without a byte order mark, the zero half of the first character tells.
func fromUTF16(text []byte) ([]byte, error) {
	var order unicode.Endianness
	switch {
	case len(text) < 4:
		return text, nil
	case bytes.HasPrefix(text, []byte("\xff\xfe\x00\x00")), bytes.HasPrefix(text, []byte("\x00\x00\xfe\xff")):
		return nil, errors.New("the file is UTF-32: save it as UTF-8")
	case bytes.HasPrefix(text, []byte("\xff\xfe")), text[0] != 0 && text[1] == 0 && text[3] == 0:
		order = unicode.LittleEndian
	case bytes.HasPrefix(text, []byte("\xfe\xff")), text[1] != 0 && text[0] == 0 && text[2] == 0:
		order = unicode.BigEndian
	default:
		return text, nil
	}
	return unicode.UTF16(order, unicode.UseBOM).NewDecoder().Bytes(text)
}

// Decode fills the struct that into points at, by the rules of package strictjson. It reads on after
// a bad field, so that the caller can name the line.
//
// Only fields with a json tag are read. A want tag tells the user what a field of an unusual type takes.
// A json.RawMessage gets its value unchecked.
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
	}
	t.seen[key] = true
	field := t.value.FieldByIndex(t.fields[index].Index).Addr().Interface()
	if raw, ok := field.(*json.RawMessage); ok {
		*raw = slices.Clone(value)
		return nil
	}
	if !utf8.Valid(value) {
		return fmt.Errorf("field %q is not UTF-8: save the file as UTF-8", key)
	}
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
