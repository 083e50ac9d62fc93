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
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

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

// Decode reads a block that Nomad has checked against Of[T]. HCL has one type for all numbers and
// allows null anywhere, so there is more to check; an error names the setting.
func Decode[T any](data []byte) (T, error) {
	var config T
	if len(data) == 0 {
		return config, nil
	}
	var block map[string]any
	if err := msgpack.Unmarshal(data, &block); err != nil {
		return config, fmt.Errorf("decode the config block: %w", err)
	}
	err := assign(reflect.ValueOf(&config).Elem(), block, "")
	return config, err
}

func assign(to reflect.Value, value any, path string) error {
	if value == nil {
		return nil
	}
	switch to.Kind() {
	case reflect.Pointer:
		to.Set(reflect.New(to.Type().Elem()))
		return assign(to.Elem(), value, path)
	case reflect.Struct:
		return assignBlock(to, value, path)
	case reflect.Slice:
		return assignList(to, value, path)
	case reflect.Int, reflect.Int64:
		// A number arrives as any of a dozen types, or as text if it fits none of them.
		n, err := strconv.ParseInt(fmt.Sprint(value), 10, to.Type().Bits())
		if err != nil {
			return fmt.Errorf("%s must be a whole number below 2^63, not %v", path, value)
		}
		to.SetInt(n)
		return nil
	case reflect.Float64:
		n, err := strconv.ParseFloat(fmt.Sprint(value), 64)
		if err != nil || math.IsInf(n, 0) {
			return fmt.Errorf("%s must be a finite number, not %v", path, value)
		}
		to.SetFloat(n)
		return nil
	default:
		from := reflect.ValueOf(value)
		if from.Kind() != to.Kind() {
			return fmt.Errorf("%s must be a %s", path, to.Kind())
		}
		to.Set(from.Convert(to.Type()))
		return nil
	}
}

func assignBlock(to reflect.Value, value any, path string) error {
	block, ok := value.(map[string]any)
	if !ok {
		return fmt.Errorf("%s must be a block", path)
	}
	for name, field := range settings(to.Type()) {
		if err := assign(to.FieldByIndex(field.Index), block[name], strings.TrimPrefix(path+"."+name, ".")); err != nil {
			return err
		}
	}
	return nil
}

// assignList keeps an empty list apart from one that was left out, which stays nil.
func assignList(to reflect.Value, value any, path string) error {
	items, ok := value.([]any)
	if !ok {
		return fmt.Errorf("%s must be a list", path)
	}
	to.Set(reflect.MakeSlice(to.Type(), len(items), len(items)))
	for i, item := range items {
		at := fmt.Sprintf("%s[%d]", path, i)
		if item == nil {
			return fmt.Errorf("%s must not be null", at)
		}
		if err := assign(to.Index(i), item, at); err != nil {
			return err
		}
	}
	return nil
}
