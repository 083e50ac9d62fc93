version: "2"

run:
  allow-parallel-runners: true

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofumpt]

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - gocritic
    - misspell
    - modernize
    - nolintlint
    - revive
    - unconvert
    - unparam

  exclusions:
    presets: [std-error-handling]
    rules:
      - path: _test\.go
        linters: [bodyclose, errcheck, unparam]

  settings:
    nolintlint:
      require-explanation: true
      require-specific: true

    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB,*rapid.T"
        - name: context-keys-type
        - name: dot-imports
        - name: error-naming
        - name: error-return
        - name: errorf
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: unreachable-code
        - name: var-declaration

    # Imports run one way: cmd → allocator, driver → sandbox, image, egress, store → guest, api.
    # Tests may reach upwards for the real thing.
    depguard:
      rules:
        everywhere:
          list-mode: lax
          allow: [github.com/hashicorp/nomad/api]
          deny:
            - pkg: github.com/hashicorp/nomad
              desc: Nomad's root module is not open source; use nomad/api, or plugins/ for the plugin protocol
            - pkg: gvisor.dev/gvisor
              desc: runsc is an external program
        product:
          files: ["!$test", "!**/e2e/**", "!**/bench/**", "!**/*test/*.go", "!**/conformance/**"]
          deny:
            - pkg: github.com/paddock-rl/paddock/toolchain/toolchaintest
              desc: only for tests
        allocator:
          files: ["${config-path}/allocator/**", "!$test"]
          deny:
            - pkg: github.com/paddock-rl/paddock/driver
              desc: the allocator reaches nodes through api/node
        driver:
          files: ["${config-path}/driver/**", "!$test"]
          deny:
            - pkg: github.com/paddock-rl/paddock/allocator
              desc: what both sides share belongs in api/node or ledger
            - pkg: github.com/paddock-rl/paddock/plugins
              desc: the driver knows nothing of Nomad's plugin protocol
        provision:
          files: ["${config-path}/provision/**", "${config-path}/hcl/**", "!$test"]
          deny:
            - { pkg: github.com/paddock-rl/paddock/devcluster, desc: imports run one way }
            - { pkg: github.com/paddock-rl/paddock/toolchain, desc: provisioning downloads nothing }
        middle:
          files:
            - "${config-path}/egress/**"
            - "${config-path}/image/**"
            - "${config-path}/ledger/**"
            - "${config-path}/pki/**"
            - "${config-path}/sandbox/**"
            - "${config-path}/snapshot/**"
            - "${config-path}/store/**"
            - "${config-path}/telemetry/**"
            - "${config-path}/trajectory/**"
            - "${config-path}/usage/**"
            - "!$test"
          deny:
            - { pkg: github.com/paddock-rl/paddock/allocator, desc: imports run one way }
            - { pkg: github.com/paddock-rl/paddock/driver, desc: imports run one way }
            - { pkg: github.com/paddock-rl/paddock/plugins, desc: imports run one way }
        guest:
          files: ["${config-path}/guest/**", "${config-path}/cmd/paddock-guest/**", "${config-path}/cmd/paddock-init/**", "!$test"]
          deny:
            - { pkg: go.opentelemetry.io, desc: nothing of a trace enters a sandbox }
        replay:
          list-mode: lax
          files: ["${config-path}/replay/**", "!$test"]
          allow: [github.com/paddock-rl/paddock/api]
          deny:
            - { pkg: github.com/paddock-rl/paddock, desc: a replay uses the public API alone }
        bottom:
          list-mode: lax
          files: ["${config-path}/api/**", "${config-path}/guest/**", "${config-path}/cmd/paddock-guest/**", "${config-path}/cmd/paddock-init/**", "!$test"]
          allow:
            - github.com/paddock-rl/paddock/api
            - github.com/paddock-rl/paddock/guest
            - github.com/paddock-rl/paddock/version
          deny:
            - { pkg: github.com/paddock-rl/paddock, desc: api and guest import nothing above them }
