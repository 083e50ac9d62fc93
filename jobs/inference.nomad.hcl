# A model served by vLLM on the GPU class, as the Nomad service "inference". It is no part of Paddock, and shows
# what such a job needs beside pools. The nodes need NVIDIA's runtime for Docker, and Nomad's Docker driver:
# see --allow-driver of `paddock configure`.
#
#   nomad job run -var model=Qwen/Qwen3-8B jobs/inference.nomad.hcl

variable "model" {
  type    = string
  default = "Qwen/Qwen3-8B"
}

variable "image" {
  type    = string
  default = "vllm/vllm-openai:latest"
}

variable "replicas" {
  type    = number
  default = 1
}

job "inference" {
  # It preempts every pool in this directory.
  priority = 80

  constraint {
    attribute = "${node.class}"
    value     = "gpu"
  }

  group "server" {
    count = var.replicas

    network {
      port "http" {
        to = 8000
      }
    }

    service {
      name     = "inference"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/health"
        interval = "10s"
        timeout  = "2s"
      }
    }

    task "vllm" {
      driver = "docker"

      config {
        image    = var.image
        args     = ["--model", var.model]
        ports    = ["http"]
        shm_size = 8589934592
      }

      # Whatever is not reserved here counts as spare.
      resources {
        cpu    = 20000
        memory = 65536

        device "nvidia/gpu" {
          count = 1
        }
      }
    }
  }
}
