# A pool named "py". Each allocation is one slot, which holds one lease at a time.
#
#   nomad job run jobs/pool.nomad.hcl
#   paddock run --pool py -- python3 --version

variable "slots" {
  type    = number
  default = 2
}

job "py" {
  # Episodes stay away from inference. A node with no class will do.
  constraint {
    attribute = "${node.class}"
    operator  = "!="
    value     = "gpu"
  }

  group "slots" {
    count = var.slots

    # The allocator sets the count from here on. Without this block it stays as it is.
    scaling {
      min = 0
      max = 1000

      policy {
        warm         = 0    # free slots to keep beyond the demand
        shrink_delay = "5m" # how long slots go unneeded before they are given back
      }
    }

    # A deployment would block scaling. Without one, a changed job replaces all slots at once.
    update {
      max_parallel = 0
    }

    migrate {
      max_parallel     = 4
      min_healthy_time = "1s"
    }

    # Otherwise a node that misses its heartbeats for half a minute loses every lease.
    disconnect {
      lost_after = "1h"
      replace    = false
    }

    task "sandbox" {
      driver = "paddock"

      # How long a slot has to finish its command and move its lease. Clients cap it by max_kill_timeout.
      kill_timeout = "5m"

      # For the pool's secrets, which the driver reads. The token never enters the sandbox.
      vault {
        change_mode  = "noop"
        env          = false
        disable_file = true
      }

      config {
        pool     = "py"
        template = "base" # what an idle slot keeps warm
        vcpus    = 2
        disk_mb  = 4096
      }

      resources {
        cpu        = 100  # a weight; vcpus is the cap
        memory     = 256  # reserved
        memory_max = 2048 # the limit
      }
    }
  }
}
