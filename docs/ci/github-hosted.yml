# Copy to .github/workflows/. Fails a pull request that makes deploy/model.onnx over 5% slower on a CPU.
# Set the repository variable EDGEPRUNE_SOURCE to what pip should install: a git+https URL or a wheel.
name: Latency gate
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - name: Check out the baseline
        uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          lfs: true
      - name: Install edgeprune without torch
        env:
          EDGEPRUNE_SOURCE: ${{ vars.EDGEPRUNE_SOURCE }}
        run: |
          python3 -m venv .gate
          .gate/bin/pip install numpy onnx onnxruntime pillow platformdirs pydantic rich scipy tomli typer
          .gate/bin/pip install --no-deps "$EDGEPRUNE_SOURCE"
      - name: Gate
        run: >-
          .gate/bin/edgeprune gate deploy/model.onnx --baseline base/deploy/model.onnx
          --target cpu --max-slowdown 5 --junit gate.xml --markdown gate.md
      - name: Add to the job summary
        if: ${{ !cancelled() && hashFiles('gate.md') != '' }}
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate-cpu
          path: gate.xml
