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
  exclusions:
    presets:
      - std-error-handling # printing, closing and removing

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
