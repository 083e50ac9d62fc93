# A pool named "spare", on the cores that GPU nodes have left over. A job of a higher priority takes them
# back, and the leases on them move to other slots of the pool.
#
#   nomad job run jobs/pool-spare-cores.nomad.hcl
#   paddock run --pool spare -- python3 --version
#
# pool.nomad.hcl explains the blocks that both have.

variable "slots" {
  type    = number
  default = 2
}

job "spare" {
  # Nomad preempts for a job whose priority is at least 10 higher. The default is 50.
  priority = 20

  # Not a constraint, so that a slot that is preempted comes back on a CPU node.
  affinity {
    attribute = "${node.class}"
    operator  = "!="
    value     = "gpu"
    weight    = -100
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
      driver = "paddock"

      # The job that preempts a slot waits this long at most.
      kill_timeout = "1m"

      config {
        pool        = "spare"
        spare_cores = true # without it, a GPU node refuses the slot
        template    = "base"
        vcpus       = 1
        disk_mb     = 4096
      }

      # Nomad preempts by what is reserved, so a slot reserves all that it can use: one core, and no memory_max.
      resources {
        cpu    = 2500
        memory = 2048
      }
    }
  }
}
