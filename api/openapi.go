package api

import _ "embed"

// OpenAPI is the description of the HTTP API, in YAML. The table of routes is generated from it, and tests hold
// it to this package's types.
//
//go:embed openapi.yaml
var OpenAPI string
