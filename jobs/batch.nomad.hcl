# One shell script in a sandbox of its own.
#
#   nomad job run -var 'script=dmesg | head -1' jobs/batch.nomad.hcl
#   nomad alloc logs -job sandboxed

variable "script" {
  type    = string
  default = "echo Hello from a sandbox; python3 --version"
}

# The client reads each string of a config block as a template once more. This keeps $ and % as they are.
locals {
  script = replace(replace(var.script, "$", "$${\"$\"}"), "%", "$${\"%\"}")
}

job "sandboxed" {
  type = "batch"

  constraint {
    attribute = "${node.class}"
    operator  = "!="
    value     = "gpu"
  }

  group "script" {
    # A script that fails is a result, and is not run again.
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      attempts  = 0
      unlimited = false
    }

    task "script" {
      driver = "paddock"

      config {
        template = "base"
        command  = "bash"
        args     = ["-c", local.script]
      }

      resources {
        cpu    = 100
        memory = 512
      }
    }
  }
}
