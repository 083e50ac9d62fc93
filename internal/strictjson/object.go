package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"unicode/utf8"
)

// ErrNotUTF8 refuses bytes that encoding/json would replace, and so run a command other than the one sent.
var ErrNotUTF8 = errors.New("not UTF-8")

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
	case !json.Valid(text):
		return malformed(name, text)
	}
	if err := decode(text, reflect.ValueOf(into).Elem()); err != nil {
		return err
	}
	return nil
}

// malformed says why text is not JSON.
func malformed(name string, text []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	err := decoder.Decode(&struct{}{})
	if err == nil {
		return fmt.Errorf("%s goes on after its JSON object, at byte %d", name, decoder.InputOffset())
	}
	if e, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("%s is not JSON: %w, at byte %d", name, e, e.Offset)
	}
	return fmt.Errorf("%s ends in the middle of its JSON object", name)
}
