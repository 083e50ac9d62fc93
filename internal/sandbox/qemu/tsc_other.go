//go:build !amd64

package qemu

// readTSC is never called, since New refuses this host.
func readTSC() uint64 { panic("microVMs need an x86-64 host") }
