package schema

import (
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/vmihailenco/msgpack/v5"
)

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
