package replay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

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
