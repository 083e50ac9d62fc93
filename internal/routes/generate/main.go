// Command generate writes the table of package routes. Its arguments are the OpenAPI document and the file to write.
//
// It imports neither routes nor api, which do not compile while the table lacks a route that they name.
package main

import (
	"bytes"
	"cmp"
	"fmt"
	"go/format"
	"log"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/getkin/kin-openapi/openapi3"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: generate DOCUMENT TABLE")
	}
	source, err := generate(os.Args[1])
	if err == nil {
		err = os.WriteFile(os.Args[2], source, 0o644)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func generate(document string) ([]byte, error) {
	doc, err := openapi3.NewLoader().LoadFromFile(document)
	if err != nil {
		return nil, err
	}
	var rows, names bytes.Buffer
	for _, path := range slices.Sorted(maps.Keys(doc.Paths.Map())) {
		item := doc.Paths.Value(path)
		for _, method := range slices.Sorted(maps.Keys(item.Operations())) {
			op := item.GetOperation(method)
			facts, _ := op.Extensions["x-paddock"].(map[string]any)
			// OpenAPI has no wildcard for methods, so it lists such a route under each.
			anyMethod, _ := facts["anyMethod"].(string)
			if anyMethod != "" && method != "GET" {
				continue
			} else if anyMethod != "" {
				method = "*"
			}
			id := cmp.Or(anyMethod, op.OperationID)
			if id == "" || (facts["scope"] == nil) != (op.Security != nil) {
				return nil, fmt.Errorf("%s %s needs an operationId, and either a scope in x-paddock or security: []", method, path)
			}
			name := strings.ToUpper(id[:1]) + id[1:]
			fmt.Fprintf(&names, "%s,\n", name)
			fmt.Fprintf(&rows, "%s = &Route{Method: %q, Path: %q, %s", name, method, path, standardFields(item, op))
			// A fact that Route has no field for is caught by the compiler.
			for _, fact := range slices.Sorted(maps.Keys(facts)) {
				if fact != "anyMethod" {
					fmt.Fprintf(&rows, "%s: %#v, ", strings.ToUpper(fact[:1])+fact[1:], facts[fact])
				}
			}
			rows.WriteString("}\n")
		}
	}
	return format.Source(fmt.Appendf(nil, `// Code generated from api/openapi.yaml by ./generate. DO NOT EDIT.

package routes

// The routes, named for their operations.
var (
%s)

// All lists the routes by path.
var All = []*Route{
%s}
`, &rows, &names))
}

// standardFields returns the fields of a Route that plain OpenAPI describes.
func standardFields(item *openapi3.PathItem, op *openapi3.Operation) string {
	var fields strings.Builder
	query := map[string][]string{}
	for _, ref := range slices.Concat(item.Parameters, op.Parameters) {
		switch p := ref.Value; {
		case p.In != openapi3.ParameterInQuery:
		case p.Schema.Value.Type.Is("array"):
			query["Lists"] = append(query["Lists"], p.Name)
		default:
			query["Query"] = append(query["Query"], p.Name)
		}
	}
	for _, field := range slices.Sorted(maps.Keys(query)) {
		fmt.Fprintf(&fields, "%s: %#v, ", field, query[field])
	}
	if op.RequestBody != nil && op.RequestBody.Value.Content["application/json"] != nil {
		fields.WriteString("Body: JSON, ")
	} else if op.RequestBody != nil {
		fields.WriteString("Body: Bytes, ")
	}
	for _, status := range op.Responses.Keys() {
		if status != "default" {
			fmt.Fprintf(&fields, "Status: %s, ", status)
		}
	}
	return fields.String()
}
