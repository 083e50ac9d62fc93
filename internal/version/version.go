// Package version names this build of Paddock.
package version

import (
	"runtime/debug"
	"strings"
)

// next is the version of a build from a checkout. deploy/dist.sh reads this line.
const next = "0.1.0-dev"

// number is set by a release, with the linker's -X flag.
var number string

// String returns the semantic version, without a leading "v".
func String() string {
	if number != "" {
		return number
	}
	// Only a module that `go install` has downloaded has a sum.
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Sum != "" {
		return strings.TrimPrefix(info.Main.Version, "v")
	}
	return next
}
