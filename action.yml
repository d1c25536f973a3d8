name: offcheck
description: Tests the offloading of model weights, and fails on what the change broke
inputs:
  backend:
    description: A built-in library such as accelerate, or the path of an adapter
    required: true
  args:
    description: More options of `offcheck run`, quoted as in a shell. Nothing in them is expanded
    default: ""
  baseline:
    description: auto for the commit that the change started from, none, or a baseline such as 1.15.0
    default: auto
  artifact:
    description: The name under which the report is kept. Each job of a matrix needs its own
    default: offcheck
outputs:
  report:
    description: The folder of the report
    value: ${{ steps.install.outputs.report }}
runs:
  using: composite
  steps:
    - name: Install offcheck
      id: install
      shell: bash
      run: |
        python -m pip install --quiet "$GITHUB_ACTION_PATH"
        echo "report=$(mktemp -d "$RUNNER_TEMP/offcheck-XXXXXX")" >> "$GITHUB_OUTPUT"
    - name: Run offcheck
      shell: bash
      env:
        BACKEND: ${{ inputs.backend }}
        ARGS: ${{ inputs.args }}
        BASELINE: ${{ inputs.baseline }}
        REPORT: ${{ steps.install.outputs.report }}
      run: offcheck github --args="$ARGS" --baseline="$BASELINE" --out="$REPORT" -- "$BACKEND"
    - name: Keep the report
      if: always() && steps.install.outputs.report
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.install.outputs.report }}
        if-no-files-found: ignore
