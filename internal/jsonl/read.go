// Package jsonl reads files that hold one JSON object a line, however an editor or a shell saved them.
package jsonl

import (
	"bytes"
	"errors"
	"io"

	"golang.org/x/text/encoding/unicode"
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
