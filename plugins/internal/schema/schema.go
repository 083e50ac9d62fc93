// Package schema describes a Go struct to Nomad as a block of HCL, and decodes what Nomad sends back.
//
// Every field with a `msgpack:"name"` tag is a setting, those of embedded structs too. Strings,
// booleans, numbers and slices of those are attributes; a struct, or a pointer to one, is an optional
// block; a slice of structs is a block that may be repeated. A setting that is left out decodes to
// its zero value.
package schema

import (
	"fmt"
	"iter"
	"reflect"
	"strings"

	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
)

// Of describes T. Defaults maps the names of top-level attributes to HCL expressions.
// It panics on a field of a type that has no form in HCL.
func Of[T any](defaults map[string]string) *nomadpb.Spec {
	spec := object(reflect.TypeFor[T]())
	members := spec.GetObject().GetMembers()
	for name, expression := range defaults {
		members[name] = &nomadpb.Spec{Kind: &nomadpb.Spec_Default_{Default: &nomadpb.Spec_Default{
			Primary:  members[name],
			Fallback: &nomadpb.Spec{Kind: &nomadpb.Spec_Literal_{Literal: &nomadpb.Spec_Literal{Expression: expression}}},
		}}}
	}
	return spec
}

// settings yields the tagged fields of a struct by their names in HCL.
func settings(t reflect.Type) iter.Seq2[string, reflect.StructField] {
	return func(yield func(string, reflect.StructField) bool) {
		for _, field := range reflect.VisibleFields(t) {
			name, _, _ := strings.Cut(field.Tag.Get("msgpack"), ",")
			if !field.Anonymous && name != "" && name != "-" && !yield(name, field) {
				return
			}
		}
	}
}

func object(t reflect.Type) *nomadpb.Spec {
	members := map[string]*nomadpb.Spec{}
	for name, field := range settings(t) {
		members[name] = member(name, field.Type)
	}
	return &nomadpb.Spec{Kind: &nomadpb.Spec_Object_{Object: &nomadpb.Spec_Object{Members: members}}}
}

func member(name string, t reflect.Type) *nomadpb.Spec {
	switch {
	case t.Kind() == reflect.Pointer:
		return member(name, t.Elem())
	case t.Kind() == reflect.Struct:
		return &nomadpb.Spec{Kind: &nomadpb.Spec_Block_{Block: &nomadpb.Spec_Block{Name: name, Nested: object(t)}}}
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct:
		return &nomadpb.Spec{Kind: &nomadpb.Spec_BlockList_{BlockList: &nomadpb.Spec_BlockList{Name: name, Nested: object(t.Elem())}}}
	default:
		return &nomadpb.Spec{Kind: &nomadpb.Spec_Attr_{Attr: &nomadpb.Spec_Attr{Name: name, Type: typeExpression(t)}}}
	}
}

func typeExpression(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "string"
	case reflect.Bool:
		return "bool"
	case reflect.Int, reflect.Int64, reflect.Float64:
		return "number"
	case reflect.Slice:
		return "list(" + typeExpression(t.Elem()) + ")"
	default:
		panic(fmt.Sprintf("schema: %s has no form in HCL", t))
	}
}
