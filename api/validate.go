package api

import (
	"cmp"
	"encoding/base64"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// What a request gets when it leaves a field out.
const (
	DefaultPool        = "default"
	DefaultTTL         = 10 * time.Minute
	DefaultWait        = time.Minute
	DefaultTimeout     = 10 * time.Minute
	DefaultOutputBytes = 1 << 20
)

// Limits past which a request is refused.
const (
	MaxRequestBytes = 16 << 20 // a JSON body, stdin included
	MaxFileBytes    = 64 << 30 // a file or an archive, in either direction
	MaxOutputBytes  = 16 << 20 // max_output_bytes, for each stream
	MaxCommandBytes = 1 << 20  // command, or all of argv
	MaxEnvBytes     = 64 << 10
	MaxLabels       = 64
	MaxLabelBytes   = 512 // a label's key, and its value
	MaxPathBytes    = 4096
	MaxGroup        = 1024
	MaxRunning      = 256       // commands in one lease at once
	MaxAnnotations  = 1024      // on one trajectory
	MaxKeys         = 1_000_000 // idempotency keys and ids of commands in one lease
	MaxTTL          = 7 * 24 * time.Hour
	MaxWait         = time.Hour
	MaxTimeout      = 24 * time.Hour
)

// ProcessOutputBytes is how much of each stream of a background process can be read again.
const ProcessOutputBytes = 16 << 20

// Duration converts a field in seconds, or returns fallback if the field was left out.
func Duration(seconds *float64, fallback time.Duration) time.Duration {
	if seconds == nil {
		return fallback
	}
	return time.Duration(*seconds * float64(time.Second))
}

// Seconds converts d for a field in seconds.
func Seconds(d time.Duration) *float64 {
	return new(d.Seconds())
}

const (
	maxNameBytes = 200
	maxUserBytes = 256
	// minPeriod keeps a tiny positive number from rounding to a duration of zero.
	minPeriod = time.Millisecond
)

var (
	namePattern   = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/:-]*$`)
	runIDPattern  = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._:-]{0,127}$`)
	digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
)

// Validate returns an *Error that names the first bad field.
func (r LeaseRequest) Validate() error {
	if r.Pool != "" {
		if err := CheckName("pool", r.Pool); err != nil {
			return err
		}
	}
	if r.Needs != nil {
		if r.Pool != "" {
			return Errorf(CodeInvalid, "give pool or needs, not both")
		}
		if err := r.Needs.Validate(); err != nil {
			return err
		}
	}
	if r.Image != "" {
		if r.Template != "" {
			return Errorf(CodeInvalid, "give template or image, not both")
		}
		if err := CheckImage("image", r.Image); err != nil {
			return err
		}
	}
	if r.Template != "" {
		if _, _, err := SplitTemplate(r.Template); err != nil {
			return err
		}
	}
	if r.Egress != nil {
		if err := r.Egress.Validate(); err != nil {
			return Errorf(CodeInvalid, "egress: %v", err)
		}
	}
	if r.Snapshot != "" && (r.Template != "" || r.Image != "") {
		return Errorf(CodeInvalid, "give one of template, image and snapshot")
	}
	if r.OnExpiry != "" && r.OnExpiry != OnExpiryEnd && r.OnExpiry != OnExpiryPause {
		return Errorf(CodeInvalid, `on_expiry must be "end" or "pause", not %.40q`, r.OnExpiry)
	}
	return cmp.Or(
		checkID("snapshot", r.Snapshot),
		checkVolumes(r.Volumes),
		checkSeconds("standby_after_seconds", r.StandbyAfterSeconds, 0, MaxTTL),
		checkSeconds("ttl_seconds", r.TTLSeconds, minPeriod, MaxTTL),
		checkSeconds("wait_seconds", r.WaitSeconds, 0, MaxWait),
		checkEnv(r.Env),
		CheckLabels("labels", r.Labels),
	)
}

// Validate returns an *Error that names the first bad field.
func (r GroupRequest) Validate() error {
	return cmp.Or(checkCount(r.Count, MaxGroup), r.LeaseRequest.Validate())
}

func checkCount(count, most int) error {
	switch {
	case count == 0:
		return Errorf(CodeInvalid, "count is required, and must be from 1 to %d", most)
	case count < 0 || count > most:
		return Errorf(CodeInvalid, "count must be from 1 to %d, not %d", most, count)
	default:
		return nil
	}
}

// Validate returns an *Error that names the first bad field.
func (r RenewRequest) Validate() error {
	return checkSeconds("ttl_seconds", r.TTLSeconds, minPeriod, MaxTTL)
}

// Validate returns an *Error if the list is missing. Package egress/allow checks its entries.
func (e Egress) Validate() error {
	if e.Allow == nil {
		return Errorf(CodeInvalid, "allow is required; [] is no network")
	}
	return nil
}

// Validate returns an *Error that names the first bad field.
func (r ExecRequest) Validate() error {
	if n := r.MaxOutputBytes; n != nil && (*n < 0 || *n > MaxOutputBytes) {
		return Errorf(CodeInvalid, "max_output_bytes must be from 0 to %d, not %d", MaxOutputBytes, *n)
	}
	if r.Session != "" && len(r.Argv) > 0 {
		return Errorf(CodeInvalid, "a session is a shell, so it takes command, not argv")
	}
	switch r.Encoding {
	case "", EncodingText:
	case EncodingBase64:
		if _, err := base64.StdEncoding.DecodeString(r.Stdin); err != nil {
			return Errorf(CodeInvalid, "stdin must be padded base64 when encoding is base64: %v", err)
		}
	default:
		return Errorf(CodeInvalid, `encoding must be "text" or "base64", not %.40q`, r.Encoding)
	}
	return cmp.Or(
		r.check(),
		checkID("session", r.Session),
		checkSeconds("timeout_seconds", r.TimeoutSeconds, minPeriod, MaxTimeout),
	)
}

// Validate returns an *Error that names the first bad field.
func (r ProcessRequest) Validate() error {
	if r.TTY != nil {
		if err := r.TTY.Validate(); err != nil {
			return Errorf(CodeInvalid, "tty: %v", err)
		}
	}
	if r.Transient && r.Backpressure {
		return Errorf(CodeInvalid, "give transient or backpressure, not both")
	}
	return cmp.Or(
		r.check(),
		checkSeconds("timeout_seconds", r.TimeoutSeconds, minPeriod, MaxTTL),
		checkText("note", r.Note, MaxNoteBytes),
	)
}

// Validate returns an *Error if the terminal has no area.
func (s TerminalSize) Validate() error {
	if s.Rows == 0 || s.Cols == 0 {
		return Errorf(CodeInvalid, "rows and cols must both be at least 1")
	}
	return nil
}

// Validate returns an *Error if the signal is unknown.
func (r SignalRequest) Validate() error {
	_, err := ParseSignal(r.Signal)
	return err
}

func (p Program) check() error {
	switch {
	case p.Command != "" && len(p.Argv) > 0:
		return Errorf(CodeInvalid, "give command or argv, not both")
	case p.Command == "" && len(p.Argv) == 0:
		return Errorf(CodeInvalid, "give command (a shell script) or argv (a program and its arguments)")
	case len(p.Argv) > 0 && p.Argv[0] == "":
		return Errorf(CodeInvalid, "argv[0] is empty; it must name a program")
	}
	return cmp.Or(
		checkID("id", p.ID),
		checkText("command", p.Command, MaxCommandBytes),
		checkText("argv", strings.Join(p.Argv, " "), MaxCommandBytes),
		checkText("cwd", p.Cwd, MaxPathBytes),
		checkText("user", p.User, maxUserBytes),
		checkEnv(p.Env),
	)
}

// checkID checks an optional name that will stand in a URL's path.
func checkID(field, value string) error {
	if value != "" && !runIDPattern.MatchString(value) {
		return Errorf(CodeInvalid, "%s %.60q must be up to 128 letters, digits and . _ : -, and not start with . : or -", field, value)
	}
	return nil
}

// CheckName checks the name of a pool or a template.
func CheckName(field, value string) error {
	if len(value) > maxNameBytes || !namePattern.MatchString(value) {
		return Errorf(CodeInvalid, "%s %.60q must be 1 to %d letters, digits and . _ - / :, and start with a letter or digit",
			field, value, maxNameBytes)
	}
	return nil
}

// SplitTemplate parses "name" or "name@digest". The digest is empty if ref pins none.
func SplitTemplate(ref string) (name, digest string, err error) {
	name, digest, pinned := strings.Cut(ref, "@")
	if err := CheckName("template", name); err != nil {
		return "", "", err
	}
	if pinned && !digestPattern.MatchString(digest) {
		return "", "", Errorf(CodeInvalid, "template: the digest %.80q must be sha256: and 64 lower-case hex digits", digest)
	}
	return name, digest, nil
}

// CheckPath checks a path inside a sandbox, which may be relative.
func CheckPath(field, value string) error {
	if value == "" {
		return Errorf(CodeInvalid, "%s is required", field)
	}
	if len(value) > MaxPathBytes {
		return Errorf(CodeInvalid, "%s has %d bytes; the limit is %d", field, len(value), MaxPathBytes)
	}
	return checkText(field, value, MaxPathBytes)
}

// CheckLabels checks a lease's labels, or a filter on them.
func CheckLabels(field string, labels map[string]string) error {
	if len(labels) > MaxLabels {
		return Errorf(CodeInvalid, "%s has %d entries; the limit is %d", field, len(labels), MaxLabels)
	}
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		switch value := labels[key]; {
		case key == "" || strings.Contains(key, "=") || strings.ContainsFunc(key, unicode.IsControl):
			return Errorf(CodeInvalid, "%s: the key %.60q must not be empty, nor hold = or a control character", field, key)
		case len(key) > MaxLabelBytes || len(value) > MaxLabelBytes:
			return Errorf(CodeInvalid, "%s: the key %.60q and its value may have %d bytes each", field, key, MaxLabelBytes)
		case strings.Contains(value, "\x00"):
			return Errorf(CodeInvalid, "%s: the value of %.60q holds a NUL byte", field, key)
		}
	}
	return nil
}

func checkEnv(env map[string]string) error {
	badInName := func(r rune) bool { return r == '=' || unicode.IsControl(r) || unicode.IsSpace(r) }
	size := 0
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if name == "" || strings.ContainsFunc(name, badInName) {
			return Errorf(CodeInvalid, "env: the name %.60q must not be empty, nor hold =, a space or a control character", name)
		}
		if strings.Contains(env[name], "\x00") {
			return Errorf(CodeInvalid, "env: the value of %.60q holds a NUL byte", name)
		}
		size += len(name) + len("=") + len(env[name])
	}
	if size > MaxEnvBytes {
		return Errorf(CodeTooLarge, "env has %d bytes; the limit is %d, so put large values in a file", size, MaxEnvBytes)
	}
	return nil
}

// checkText checks a string that will reach the kernel, where NUL would end it early.
func checkText(field, value string, limit int) error {
	if len(value) > limit {
		return Errorf(CodeTooLarge, "%s has %d bytes; the limit is %d", field, len(value), limit)
	}
	if strings.Contains(value, "\x00") {
		return Errorf(CodeInvalid, "%s holds a NUL byte", field)
	}
	return nil
}

func checkSeconds(field string, seconds *float64, least, most time.Duration) error {
	if seconds == nil || (*seconds >= least.Seconds() && *seconds <= most.Seconds()) {
		return nil
	}
	return Errorf(CodeInvalid, "%s must be from %g to %g, not %g", field, least.Seconds(), most.Seconds(), *seconds)
}

// linuxSignals is in the order of the guest's numbers, from 1, whatever system the caller runs on.
var linuxSignals = strings.Fields(`HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT
	CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS`)

const maxSignal = 64

// ParseSignal returns the Linux number of a signal written like "SIGINT", "INT" or "2".
func ParseSignal(name string) (int, error) {
	if i := slices.Index(linuxSignals, strings.TrimPrefix(strings.ToUpper(name), "SIG")); i >= 0 {
		return i + 1, nil
	}
	if n, err := strconv.Atoi(name); err == nil && n >= 1 && n <= maxSignal {
		return n, nil
	}
	return 0, Errorf(CodeInvalid, "signal %.40q is unknown; give a name like SIGINT or a number from 1 to %d", name, maxSignal)
}
