package e2b

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/steps"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// A log must fit in one record of Consul, so a long one loses its middle.
const (
	headBytes = 64 << 10
	tailBytes = 32 << 10
	lineBytes = 2 << 10
	// entryBytes is what a line costs in the record besides its text.
	entryBytes = 64
)

var (
	nativeHeading = regexp.MustCompile(`^Step (\d+)/(\d+): `)
	nativeFailure = regexp.MustCompile(`Dockerfile line (\d+): `)
	escapeCodes   = regexp.MustCompile("\x1b\\[[0-9;?]*[A-Za-z]")
)

// buildLog cuts the log of a native build into lines, and replaces the Dockerfile's step headings with E2B's.
type buildLog struct {
	plan []steps.Line

	mu      sync.Mutex
	partial []byte
	step    string
	// head only grows. Once it is full, tail has the latest lines, which nobody sees before the end.
	head, tail         []ledger.E2BLine
	headSize, tailSize int
}

func newBuildLog(plan []steps.Line, earlier []ledger.E2BLine) *buildLog {
	return &buildLog{plan: plan, head: slices.Clone(earlier)}
}

func (l *buildLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for piece := range bytes.Lines(p) {
		l.partial = append(l.partial, piece[:min(len(piece), lineBytes-len(l.partial))]...)
		if piece[len(piece)-1] == '\n' {
			l.endLine()
		}
	}
	return len(p), nil
}

func (l *buildLog) endLine() {
	text := printable(string(l.partial))
	l.partial = l.partial[:0]
	if match := nativeHeading.FindStringSubmatch(text); match != nil && match[2] == strconv.Itoa(len(l.plan)) {
		if line, ok := l.line(match[1]); ok {
			l.step, text = line.Step, line.Heading
		}
	}
	if text == "" {
		return
	}
	entry := ledger.E2BLine{At: time.Now().UTC(), Step: l.step, Text: text}
	if l.headSize < headBytes {
		l.head, l.headSize = append(l.head, entry), l.headSize+len(text)+entryBytes
		if l.headSize >= headBytes {
			l.head = append(l.head, ledger.E2BLine{At: entry.At, Level: "warn", Text: "The log is long: its last lines follow when the build ends"})
		}
		return
	}
	l.tail, l.tailSize = append(l.tail, entry), l.tailSize+len(text)+entryBytes
	for l.tailSize > tailBytes {
		l.tail, l.tailSize = l.tail[1:], l.tailSize-len(l.tail[0].Text)-entryBytes
	}
}

// printable drops what a terminal would act on. What is left at most doubles in JSON.
func printable(text string) string {
	return strings.TrimRight(strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, escapeCodes.ReplaceAllString(text, "")), " ")
}

func (l *buildLog) line(number string) (steps.Line, bool) {
	n, _ := strconv.Atoi(number)
	if n < 1 || n > len(l.plan) {
		return steps.Line{}, false
	}
	return l.plan[n-1], true
}

// lines returns what clients may see of a build that goes on.
func (l *buildLog) lines() []ledger.E2BLine {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clip(l.head)
}

// finish returns the log of a build that has ended.
func (l *buildLog) finish() []ledger.E2BLine {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLine()
	return slices.Concat(l.head, l.tail)
}

// explain returns the error of a failed build, with the E2B step in which it occurred.
func (l *buildLog) explain(err error) *ledger.E2BLine {
	why := &ledger.E2BLine{At: time.Now().UTC(), Text: fmt.Sprintf("%.4000s", err)}
	if l.step != "" { // All steps may have run, and the start command failed.
		why.Step = "finalize"
	}
	if match := nativeFailure.FindStringSubmatch(why.Text); match != nil {
		if line, ok := l.line(match[1]); ok {
			why.Step, why.Text = line.Step, strings.Replace(why.Text, match[0], "step "+line.Step+": ", 1)
		}
	}
	return why
}
