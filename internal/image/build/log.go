package build

import (
	"fmt"
	"io"
	"strings"
	"unicode"
)

// logWriter keeps the build's own lines apart from output that does not end its line.
// A log that cannot be written does not fail a build.
type logWriter struct {
	w       io.Writer
	midLine bool
}

func (l *logWriter) Write(p []byte) (int, error) {
	if len(p) > 0 {
		l.midLine = p[len(p)-1] != '\n'
		_, _ = l.w.Write(p)
	}
	return len(p), nil
}

func (l *logWriter) endLine() {
	if l.midLine {
		_, _ = l.Write([]byte("\n"))
	}
}

func (l *logWriter) line(format string, args ...any) {
	l.endLine()
	_, _ = io.WriteString(l, printable(fmt.Sprintf(format, args...))+"\n")
}

// note is a line about the step in progress.
func (l *logWriter) note(format string, args ...any) {
	l.line(" ---> "+format, args...)
}

// printable leaves nothing that a terminal would act on.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// summary shortens a command to one line.
func summary(command string) string {
	const maxRunes = 200
	runes := []rune(strings.Join(strings.Fields(printable(command)), " "))
	if len(runes) > maxRunes {
		return string(runes[:maxRunes]) + "..."
	}
	return string(runes)
}
