# A pool named "harbor", with the resources and the public network that most of Harbor's tasks ask for.
#
#   nomad job run examples/harbor/pool.nomad.hcl
#   paddock rollout TASKS --pools harbor --out results.jsonl

variable "slots" {
  type    = number
  default = 4
}

variable "allow" {
  description = "The most that a task may reach. An entry without a port is for 80 and 443."
  type        = list(string)
  default     = ["*"]
}

variable "resolve" {
  description = "name=address entries that take the place of DNS. The node needs allow_private."
  type        = list(string)
  default     = []
}

# jobs/pool.nomad.hcl explains the blocks that both have.
job "harbor" {
  constraint {
    attribute = "${node.class}"
    operator  = "!="
    value     = "gpu"
  }

  group "slots" {
    count = var.slots

    update {
      max_parallel = 0
    }

    disconnect {
      lost_after = "1h"
      replace    = false
    }

    task "sandbox" {
      driver       = "paddock"
      kill_timeout = "5m"

      config {
        pool    = "harbor"
        vcpus   = 2
        disk_mb = 10240

        egress {
          allow   = var.allow
          resolve = var.resolve
        }
      }

      resources {
        cpu        = 100
        memory     = 256
        memory_max = 4096
      }
    }
  }
}
