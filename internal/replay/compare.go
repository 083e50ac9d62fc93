package replay

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/api"
)

// Mismatch is one thing that came out otherwise. Its fields are short, and safe to print.
type Mismatch struct {
	// In names the thing, as in "stdout, line 3".
	In       string `json:"in"`
	Recorded string `json:"recorded"`
	Replayed string `json:"replayed"`
}

// Comparer says what counts as the same. Its zero value compares all output.
type Comparer struct {
	// ExitCodesOnly leaves out output and the content of downloads.
	ExitCodesOnly bool
	// Ignore matches text that may differ.
	Ignore []*regexp.Regexp
}

// Results compares how a command ended, and its output unless a timeout cut that off at some arbitrary point.
func (c Comparer) Results(recorded, replayed *api.ExecResult) []Mismatch {
	found := unequal("the end", ending(recorded), ending(replayed))
	if recorded.TimedOut || replayed.TimedOut {
		return found
	}
	stdout, stderr := Streams(recorded)
	stdoutNow, stderrNow := Streams(replayed)
	return append(append(found, c.Texts("stdout", stdout, stdoutNow)...), c.Texts("stderr", stderr, stderrNow)...)
}

// Streams returns a result's output as the bytes that it stands for.
func Streams(r *api.ExecResult) (stdout, stderr string) {
	return decode(r.Stdout, r.Encoding), decode(r.Stderr, r.Encoding)
}

func decode(text string, encoding api.Encoding) string {
	if encoding == api.EncodingBase64 {
		if data, err := base64.StdEncoding.DecodeString(text); err == nil {
			return string(data)
		}
	}
	return text
}

// Texts returns the first line that differs, if any.
func (c Comparer) Texts(name, recorded, replayed string) []Mismatch {
	recorded, replayed = c.mask(recorded), c.mask(replayed)
	if recorded == replayed {
		return nil
	}
	at := 0
	for at < min(len(recorded), len(replayed)) && recorded[at] == replayed[at] {
		at++
	}
	start := strings.LastIndexByte(recorded[:at], '\n') + 1
	line := func(text string) string {
		text, _, whole := strings.Cut(text[start:], "\n")
		switch {
		case whole:
			return `"` + excerpt(text, at-start) + `\n"`
		case text == "":
			return "nothing"
		default:
			return `"` + excerpt(text, at-start) + `"`
		}
	}
	return []Mismatch{{fmt.Sprintf("%s, line %d", name, strings.Count(recorded[:start], "\n")+1), line(recorded), line(replayed)}}
}

func (c Comparer) mask(text string) string {
	if c.ExitCodesOnly {
		return ""
	}
	for _, pattern := range c.Ignore {
		text = pattern.ReplaceAllLiteralString(text, "…")
	}
	return text
}

func unequal(in, recorded, replayed string) []Mismatch {
	if recorded == replayed {
		return nil
	}
	return []Mismatch{{in, excerpt(recorded, 0), excerpt(replayed, 0)}}
}

// excerpt returns the part of text around a byte, with all escaped that a terminal would act on.
func excerpt(text string, around int) string {
	const before, width = 40, 160
	var b strings.Builder
	if from := around - before; from > 0 && len(text) > width {
		for from < around && !utf8.RuneStart(text[from]) {
			from++
		}
		b.WriteString("…")
		text = text[from:]
	}
	for shown := 0; text != ""; shown++ {
		if shown == width {
			return b.String() + "…"
		}
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return b.String()
}

// Title says in one line, which is safe to print, what a record describes.
func Title(r api.Record) string {
	return excerpt(strings.TrimSpace(title(r)), 0)
}

func title(r api.Record) string {
	switch {
	case r.Start != nil:
		from := fmt.Sprintf("%s@%.19s", r.Start.Request.Template, r.Start.TemplateDigest)
		if r.Epoch > 1 {
			from = fmt.Sprint("step ", r.Start.Step)
		} else if r.Start.Snapshot != "" {
			from = fmt.Sprintf("snapshot %s of lease %s", r.Start.Snapshot, r.Start.Parent)
		}
		return fmt.Sprintf("from %s, in pool %s on %s", from, r.Start.Request.Pool, r.Start.Node)
	case r.Grade != nil:
		return gradeTitle(r)
	case r.Command != nil:
		return program(r.Command.Program)
	case r.Process != nil:
		return program(r.Process.Program)
	case r.Result != nil:
		return ending(r.Result)
	case r.Call != nil && r.Kind == api.KindCall && r.Call.Path != "":
		return r.Call.Method + " /" + resource(r.Call) + " " + r.Call.Path
	case r.Call != nil && r.Kind == api.KindCall:
		return r.Call.Method + " " + r.Call.Route
	case r.Call != nil:
		return fmt.Sprintf("%s, %d bytes", r.Call.Path, r.Call.Bytes)
	case r.Egress != nil:
		return cmp.Or(strings.Join(r.Egress.Allow, " "), "no network")
	case r.Connection != nil:
		return strings.TrimSuffix(fmt.Sprintf("%s %s:%d", r.Connection.Verdict, r.Connection.Host, r.Connection.Port), ":0")
	case r.State != nil:
		return fmt.Sprint(r.State.State, " ", r.State.Reason, " ", r.State.Detail)
	case r.Annotation != nil:
		var parts []string
		if r.Annotation.Reward != nil {
			parts = append(parts, fmt.Sprint("reward ", *r.Annotation.Reward))
		}
		for _, key := range slices.Sorted(maps.Keys(r.Annotation.Labels)) {
			parts = append(parts, key+"="+r.Annotation.Labels[key])
		}
		return strings.Join(parts, " ")
	default:
		return r.Snapshot + " " + strings.Join(r.Children, " ")
	}
}

// gradeTitle puts the command last, where a long one cannot crowd out the reward.
func gradeTitle(r api.Record) string {
	text := string(r.Grade.Status)
	if r.Grade.Reward != nil {
		text += fmt.Sprint(", reward ", *r.Grade.Reward)
	}
	if r.ID == inPlace {
		text += ", in place"
	}
	if r.Command != nil {
		text += ": " + program(r.Command.Program)
	}
	return text
}

func program(p api.Program) string {
	words := slices.Clone(p.Argv)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, " \t\n") {
			words[i] = strconv.Quote(word)
		}
	}
	return p.Command + strings.Join(words, " ")
}

func ending(r *api.ExecResult) string {
	switch {
	case r.TimedOut:
		return "timed out"
	case r.ExitCode == nil:
		return "still running"
	case r.OOMKilled:
		return fmt.Sprintf("exit code %d, out of memory", *r.ExitCode)
	default:
		return fmt.Sprint("exit code ", *r.ExitCode)
	}
}
