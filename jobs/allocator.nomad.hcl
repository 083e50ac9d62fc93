# The allocator as a service. It keeps no state, so any number may run.
#
#   nomad job run jobs/allocator.nomad.hcl
#   nomad service info paddock-allocator
#
# The env file of `paddock dev` sets the variables. Elsewhere, use -var or NOMAD_VAR_<name>.

variable "paddock_binary" {
  description = "The paddock program on the nodes: a path, or a name on the Nomad agent's PATH."
  type        = string
  default     = "paddock"
}

variable "paddock_token" {
  description = "The bearer token that callers must send. Whoever can read the job can read it."
  type        = string
}

variable "paddock_certs" {
  description = "A directory on the nodes with ca.pem, allocator.pem and allocator-key.pem from `paddock certs`."
  type        = string
  default     = "/etc/paddock/tls"
}

variable "paddock_consul_addr" {
  type    = string
  default = "127.0.0.1:8500"
}

variable "paddock_nomad_addr" {
  description = "Nomad's URL. Without it, no pool grows or shrinks."
  type        = string
  default     = ""
}

variable "paddock_nomad_token" {
  description = "A token that may list, read and scale jobs, if Nomad has ACLs. Whoever can read the job can read it."
  type        = string
  default     = ""
}

variable "paddock_store" {
  description = "The nodes' store, a directory or an s3:// URL. Without it, no template can be built."
  type        = string
  default     = ""
}

variable "paddock_build_pool" {
  description = "The pool in which build steps run. It must have no secrets."
  type        = string
  default     = ""
}

variable "count" {
  type    = number
  default = 2
}

job "paddock-allocator" {
  group "allocator" {
    count = var.count

    update {
      max_parallel     = 1
      min_healthy_time = "2s"
      auto_revert      = true
    }

    network {
      port "http" {}
    }

    service {
      name     = "paddock-allocator"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/healthz"
        interval = "2s"
        timeout  = "2s"
      }
    }

    # Callers stop finding it before it stops.
    shutdown_delay = "1s"

    task "allocator" {
      driver = "raw_exec"

      config {
        command = var.paddock_binary
        args = [
          "allocator",
          "--listen", "${NOMAD_ADDR_http}",
          "--consul", var.paddock_consul_addr,
          "--node-ca", "${var.paddock_certs}/ca.pem",
          "--node-cert", "${var.paddock_certs}/allocator.pem",
          "--node-key", "${var.paddock_certs}/allocator-key.pem",
          "--nomad=${var.paddock_nomad_addr}",
          "--store=${var.paddock_store}",
          "--build-pool=${var.paddock_build_pool}",
        ]
      }

      env {
        PADDOCK_TOKEN = var.paddock_token
        NOMAD_TOKEN   = var.paddock_nomad_token
      }

      resources {
        cpu    = 500
        memory = 512
      }
    }
  }
}
