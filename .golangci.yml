version: "2"

linters:
  default: standard
  enable:
    - copyloopvar
    - errorlint # wrapped errors are compared with errors.Is and errors.As
    - intrange
    - misspell
    - nilerr # an error that was checked is not then dropped
    - nolintlint
    - unconvert
    - usetesting
    - wastedassign
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      # The defaults, less QF1008: naming an embedded field says whose member is meant.
      checks: [all, -ST1000, -ST1003, -ST1016, -ST1020, -ST1021, -ST1022, -QF1008]
  exclusions:
    presets:
      - std-error-handling # printing, closing and removing

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
