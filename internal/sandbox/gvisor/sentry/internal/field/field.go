// Package field reaches the few unexported fields of gVisor that the sentry needs. If a new gVisor renames
// one, every sandbox fails at its start with that field's name.
package field

import (
	"fmt"
	"reflect"
)

// Of follows a pointer to a struct through the named fields, each of which but the last is such a pointer
// too. The result can be read and set.
func Of(pointer reflect.Value, names ...string) reflect.Value {
	for _, name := range names {
		found := pointer.Elem().FieldByName(name)
		if !found.IsValid() {
			panic(fmt.Sprintf("gVisor's %s no longer has the field %s", pointer.Type().Elem(), name))
		}
		pointer = reflect.NewAt(found.Type(), found.Addr().UnsafePointer()).Elem()
	}
	return pointer
}
