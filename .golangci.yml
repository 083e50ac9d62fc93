version: "2"

run:
  allow-parallel-runners: true
  build-tags: [upgrade]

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
    modernize:
      # A literal that names its embedded type says which part of a request each field belongs to.
      disable: [embedlit]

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

    # Go keeps internal/ private. These are the rules about imports that it cannot express.
    depguard:
      rules:
        everywhere:
          list-mode: lax
          allow: [github.com/hashicorp/nomad/api]
          deny:
            - pkg: github.com/hashicorp/nomad
              desc: Nomad's root module is not open source; use nomad/api, or plugins/ for the plugin protocol
        gvisor:
          list-mode: lax
          files: ["!${config-path}/internal/sandbox/gvisor/sentry/**"]
          deny:
            - pkg: gvisor.dev/gvisor
              desc: only the sentry links gVisor
        guest:
          list-mode: lax
          files: ["${config-path}/internal/guest/**", "!$test"]
          deny:
            - pkg: go.opentelemetry.io
              desc: nothing of a trace enters a sandbox
