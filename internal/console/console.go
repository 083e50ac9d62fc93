// Package console is for code that runs in a user's terminal: it makes text safe to print, and keeps
// Ctrl-C working while a read blocks.
package console

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// cleanUpLimit bounds the calls that are made on the way out, also after Ctrl-C.
const cleanUpLimit = 15 * time.Second

// Printable escapes whatever a terminal would act on instead of showing.
func Printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// OneLine makes an error's text fit to print.
func OneLine(text string) string {
	return Printable(strings.Join(strings.Fields(text), " "))
}

// Bytes writes a size in decimal units.
func Bytes(n int64) string {
	size := float64(n)
	for _, unit := range []string{"kB", "MB"} {
		size /= 1000
		if size < 999.95 {
			return fmt.Sprintf("%.1f %s", size, unit)
		}
	}
	return fmt.Sprintf("%.1f GB", size/1000)
}

// Millis writes a duration, given in milliseconds, no more exactly than a reader cares for.
func Millis(ms int64) string {
	d := time.Duration(ms) * time.Millisecond
	if d >= time.Second {
		d = d.Round(100 * time.Millisecond)
	}
	return d.String()
}

// Warnf prints one line on stderr.
func Warnf(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "paddock:", OneLine(fmt.Sprintf(format, args...)))
}

// CleanUp makes a call that must be tried even if ctx was cancelled, and warns if it fails.
func CleanUp(ctx context.Context, what string, call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpLimit)
	defer cancel()
	if err := call(ctx); err != nil {
		Warnf("could not %s: %v", what, err)
	}
}

// Interruptible waits for work that may block on a standard stream or a pipe, which no context can
// interrupt. If ctx ends first the work goes on until the program exits, so the caller must exit soon.
func Interruptible[T any](ctx context.Context, work func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = work()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// ReadInput parses the file that a user has named, which is stdin for "-". It is Interruptible.
func ReadInput[T any](ctx context.Context, path string, parse func(io.Reader) (T, error)) (T, error) {
	return Interruptible(ctx, func() (value T, err error) {
		file := os.Stdin
		if path != "-" {
			if file, err = os.Open(path); err != nil {
				return value, err
			}
			defer file.Close()
		}
		if value, err = parse(file); err != nil {
			return value, fmt.Errorf("reading %s: %w", path, err)
		}
		return value, nil
	})
}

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
