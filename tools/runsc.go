// Package tools holds the pins of the programs that are built from source.
//
// The runsc module is kept as runsc.mod and runsc.sum because Go embeds nothing
// from a directory that has a go.mod, and paddock must be able to build runsc
// far from this checkout. It cannot be part of the main module, whose newer OCI
// types runsc does not compile with. CONTRIBUTING.md says how to move the pin.
package tools

import _ "embed"

// RunscMod is the go.mod of a module that builds runsc.
//
//go:embed runsc.mod
var RunscMod string

// RunscSum is the go.sum that goes with RunscMod.
//
//go:embed runsc.sum
var RunscSum string
