// Package nomadpb is the part of Nomad's plugin protocol that a task driver needs.
//
// What must match Nomad is the proto package, service and method names, the field numbers and types,
// and the full name of RecoverableError. All other names are Paddock's, and fields that the driver has no
// use for are left out.
package nomadpb

//go:generate go run -C ../../../tools/protogen . ../../plugins/internal/nomadpb
