package api

import "time"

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
