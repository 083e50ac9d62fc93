package console

import (
	"regexp"
	"strings"
)

// maxLogLine is where a line that does not end is passed on anyway.
const maxLogLine = 4096

// decoration matches the sequences for colours and cursor moves, which would only be clutter once escaped.
var decoration = regexp.MustCompile("\x1b\\[[0-9;?]*[A-Za-z]")

// LineWriter cuts a log into lines that are safe on a terminal. It is not safe for concurrent use.
type LineWriter struct {
	// Each gets every line, without its end.
	Each    func(line string)
	pending []byte
	// afterReturn is set while a newline would only complete a CRLF.
	afterReturn bool
}

func (w *LineWriter) Write(p []byte) (int, error) {
	for _, c := range p {
		switch {
		case c == '\r':
			w.Flush()
		case c != '\n':
			w.pending = append(w.pending, c)
		case !w.afterReturn:
			w.emit()
		}
		w.afterReturn = c == '\r'
	}
	if len(w.pending) > maxLogLine {
		w.emit()
	}
	return len(p), nil
}

// Flush passes on a line that has not ended.
func (w *LineWriter) Flush() {
	if len(w.pending) > 0 {
		w.emit()
	}
}

func (w *LineWriter) emit() {
	line := decoration.ReplaceAllString(string(w.pending), "")
	w.pending = w.pending[:0]
	w.Each(Printable(strings.ReplaceAll(line, "\t", "    ")))
}
