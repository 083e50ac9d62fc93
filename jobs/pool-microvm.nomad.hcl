# A pool named "vm", whose sandboxes are QEMU microVMs. Callers use it as they use any other.
#
#   nomad job run jobs/pool-microvm.nomad.hcl
#   paddock run --pool vm -- uname -r
#
# pool.nomad.hcl explains the blocks that both have.

variable "slots" {
  type    = number
  default = 2
}

variable "accelerator" {
  description = "Set it to kvm where the code is hostile: emulation is no security boundary."
  type        = string
  default     = "kvm,emulation"
}

job "vm" {
  constraint {
    attribute = "${node.class}"
    operator  = "!="
    value     = "gpu"
  }

  # Only a node that can run microVMs has this attribute, and "emulation" only if its config allows that.
  constraint {
    attribute = "${attr.driver.paddock.runtime.qemu.accelerator}"
    operator  = "set_contains_any"
    value     = var.accelerator
  }

  group "slots" {
    count = var.slots

    scaling {
      min = var.slots # a microVM is slow to boot
      max = 1000
    }

    update {
      max_parallel = 0
    }

    migrate {
      max_parallel     = 4
      min_healthy_time = "1s"
    }

    disconnect {
      lost_after = "1h"
      replace    = false
    }

    task "sandbox" {
      driver       = "paddock"
      kill_timeout = "5m"

      vault {
        change_mode  = "noop"
        env          = false
        disable_file = true
      }

      config {
        pool     = "vm"
        runtime  = "qemu"
        template = "base"
        vcpus    = 1
        disk_mb  = 4096
      }

      resources {
        cpu        = 100
        memory     = 256 # reserved
        memory_max = 512 # the guest's RAM, which its page cache fills in time
      }
    }
  }
}
