package strictjson

import (
	"bytes"
	"encoding/json"
	"iter"
)

// Members yields the keys and values of an object in order, or the elements of an array with empty keys.
// The text must be valid JSON, with no space before it.
func Members(text []byte) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		for rest := skip(text[1:]); rest[0] != '}' && rest[0] != ']'; {
			var key string
			if text[0] == '{' {
				n := valueLength(rest)
				key, rest = unquote(rest[:n]), skip(rest[n:])
			}
			n := valueLength(rest)
			if !yield(key, rest[:n]) {
				return
			}
			rest = skip(rest[n:])
		}
	}
}

// skip drops what stands between two values.
func skip(text []byte) []byte { return bytes.TrimLeft(text, " \t\r\n,:") }

// valueLength measures the value that text starts with, inside an object or an array.
func valueLength(text []byte) int {
	if c := text[0]; c != '"' && c != '{' && c != '[' {
		return bytes.IndexAny(text, " \t\r\n,]}")
	}
	for i, depth := 0, 0; ; i++ {
		switch text[i] {
		case '{', '[':
			depth++
		case '}', ']':
			depth--
		case '"':
			for i++; text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		}
		if depth == 0 {
			return i + 1
		}
	}
}

func unquote(quoted []byte) string {
	if bytes.IndexByte(quoted, '\\') < 0 {
		return string(quoted[1 : len(quoted)-1])
	}
	var text string
	_ = json.Unmarshal(quoted, &text) // It is a valid string.
	return text
}
