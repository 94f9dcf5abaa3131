name: Report from a Mac
description: Tell us whether mlxpool works on your Mac, and how fast. A report that all passes helps too.
title: "Mac report: "
body:
  - type: input
    id: chip
    attributes:
      label: Chip and macOS version
      placeholder: M3 Max, macOS 15.4
    validations:
      required: true
  - type: textarea
    id: output
    attributes:
      label: Output of `mlxpool check --report`
      description: If it crashed, paste what it printed until then.
      render: text
    validations:
      required: true
  - type: textarea
    id: files
    attributes:
      label: Files
      description: >-
        Drop `mlxpool-report.json` here; it shows your home folder as `~`. To offer defaults for
        everyone with your chip, add the file from `mlxpool bench all --tune --json > my-mac.json`.
  - type: textarea
    id: trouble
    attributes:
      label: Anything that went wrong in your own program
      description: The call, its shapes and types, and the whole warning or error.
