// Package devicepb is the part of Nomad's protocol for device plugins that the tests' plugin needs.
// As in package nomadpb, only the proto package, the service, the methods and the fields' numbers are Nomad's.
package devicepb

//go:generate go run -C ../../../../tools/protogen . ../../plugins/internal/gpuplugin/devicepb
