version: "2"

run:
  build-tags: [learn, chaos, interop, bench]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt]

linters:
  default: standard
  enable: [depguard, errorlint, misspell]
  settings:
    depguard:
      # Imports go only downward. Tests may reach anywhere.
      rules:
        services:
          files: ["!$test", "!**/internal/app/**", "!**/internal/simulate/**", "!**/services/**", "!**/bench/**"]
          deny:
            - pkg: github.com/rollmill/rollmill/services
              desc: internal/app wires the services
        app:
          files: ["!$test", "!**/cmd/**", "!**/pkg/rollmill/**", "!**/internal/app/**", "!**/internal/testkit/**", "!**/bench/**"]
          deny:
            - pkg: github.com/rollmill/rollmill/internal/app
              desc: only commands and pkg/rollmill stand above internal/app
        scheduler:
          files: ["!$test", "**/services/scheduler/**"]
          list-mode: lax
          allow: [github.com/rollmill/rollmill/services/scheduler]
          deny: &other-services
            - pkg: github.com/rollmill/rollmill/services
              desc: services meet only on the bus
        rollout:
          files: ["!$test", "**/services/rollout/**"]
          list-mode: lax
          allow: [github.com/rollmill/rollmill/services/rollout]
          deny: *other-services
        grader:
          files: ["!$test", "**/services/grader/**"]
          list-mode: lax
          allow: [github.com/rollmill/rollmill/services/grader]
          deny: *other-services
        batcher:
          files: ["!$test", "**/services/batcher/**"]
          list-mode: lax
          allow: [github.com/rollmill/rollmill/services/batcher]
          deny: *other-services
        trainer-bridge:
          files: ["!$test", "**/services/trainer-bridge/**"]
          deny: *other-services
        monitor:
          files: ["!$test", "**/services/monitor/**"]
          list-mode: lax
          allow: [github.com/rollmill/rollmill/services/monitor]
          deny: *other-services
        fold:
          files: ["!$test", "**/internal/runstate/**"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/rollmill/rollmill/pkg/messages
            - github.com/rollmill/rollmill/internal/config
            - github.com/rollmill/rollmill/internal/input
            - github.com/rollmill/rollmill/internal/shuffle
            - github.com/vmihailenco/msgpack/v5
            - github.com/klauspost/compress/s2
        wire:
          files: ["!$test", "**/pkg/messages/**"]
          list-mode: strict
          allow: [$gostd, github.com/vmihailenco/msgpack/v5, github.com/rollmill/rollmill/internal/packed]
        packed:
          files: ["!$test", "**/internal/packed/**"]
          list-mode: strict
          allow: [$gostd]
        checker:
          files: ["!$test", "**/test/chaos/checker/**"]
          list-mode: lax
          allow: [github.com/rollmill/rollmill/pkg/messages]
          deny:
            - pkg: github.com/rollmill/rollmill
              desc: the checker shares only pkg/messages with the services
  exclusions:
    presets: [std-error-handling]
