// Command standin takes QEMU's place in tests of the probe for KVM, and never uses KVM. Its name says
// how it behaves.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const qemu = "/usr/bin/qemu-system-x86_64"

func main() {
	name, args := filepath.Base(os.Args[0]), os.Args[1:]
	switch khz, works := strings.CutPrefix(name, "works-"); {
	case name == "old":
		fmt.Println("QEMU emulator version 6.2.0")
	case name == "stranger":
		fmt.Println("something else")
	case slices.Contains(args, "--version"):
		fmt.Println("QEMU emulator version 7.2.0")
	case name == "hangs":
		time.Sleep(time.Hour)
	case works && slices.Contains(args, "kvm"):
		value := func(flag string) *string { return &args[slices.Index(args, flag)+1] }
		*value("-accel") = "tcg"
		*value("-cpu") = strings.Replace(*value("-cpu"), "host", "max,la57=off", 1)
		*value("-append") += " mitigations=off tsc=reliable no_timer_check tsc_early_khz=" + khz
		fmt.Println(syscall.Exec(qemu, append([]string{qemu}, args...), nil))
	default:
		fmt.Println("qemu: failed to initialize kvm: Device or resource busy")
	}
}
