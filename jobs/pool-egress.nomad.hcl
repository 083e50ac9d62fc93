# A pool named "online" that reaches a mirror, and an API with a token that stays outside its sandboxes.
#
#   vault kv put secret/default/online/api token=…
#   nomad job run -var api_host=api.example.com jobs/pool-egress.nomad.hcl
#   paddock run --pool online -- bash -c 'curl -H "Authorization: Bearer $API_TOKEN" https://api.example.com/'

variable "slots" {
  type    = number
  default = 2
}

variable "api_host" {
  description = "The host that gets the token, with its port unless that is 443."
  type        = string
  default     = "api.example.com"
}

variable "allow" {
  description = "What else a sandbox may reach."
  type        = list(string)
  default     = ["mirror.example.com"]
}

variable "resolve" {
  description = "name=address entries that take the place of DNS. The node needs allow_private."
  type        = list(string)
  default     = []
}

variable "ca_file" {
  description = "A file on the node with the root of api_host's certificate. The node needs allow_private."
  type        = string
  default     = ""
}

# pool.nomad.hcl explains the blocks that both have.
job "online" {
  constraint {
    attribute = "${node.class}"
    operator  = "!="
    value     = "gpu"
  }

  group "slots" {
    count = var.slots

    scaling {
      min = 0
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

      # Without "noop", each new token would restart the slot and end its lease.
      vault {
        change_mode  = "noop"
        env          = false
        disable_file = true
      }

      config {
        pool     = "online"
        runtime  = "gvisor"
        template = "base"
        vcpus    = 2
        disk_mb  = 4096

        egress {
          allow   = concat(var.allow, [var.api_host])
          resolve = var.resolve
          ca_file = var.ca_file
        }

        secret {
          env   = "API_TOKEN" # holds a placeholder
          path  = "secret/data/default/online/api"
          field = "token"
          hosts = [var.api_host]
        }
      }

      resources {
        cpu        = 100
        memory     = 256
        memory_max = 2048
      }
    }
  }
}
