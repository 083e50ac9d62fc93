# A pool named "gpu", in which each slot has a GPU of its own. The nodes need nomad-device-nvidia: see docs/operations/pools.md.
#
#   nomad job run jobs/pool-gpu.nomad.hcl
#   paddock run --pool gpu -- nvidia-smi
#
# pool.nomad.hcl explains the blocks that both have.

variable "slots" {
  type    = number
  default = 1
}

job "gpu" {
  # Above spare cores and below inference. Preemption ends a lease here, since its sandbox cannot be saved.
  priority = 50

  constraint {
    attribute = "${node.class}"
    value     = "gpu"
  }

  group "slots" {
    count = var.slots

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

      config {
        pool     = "gpu"
        template = "base"
        vcpus    = 4
        disk_mb  = 16384
      }

      resources {
        cpu    = 2000
        memory = 8192

        # For more GPUs raise count. Of two blocks, the plugin's variable would name only the last one's.
        device "nvidia/gpu" {
          count = 1
        }
      }
    }
  }
}
