# Copy to .github/workflows/. Needs one runner, labelled jetson, on a board with JetPack 6 or later.
# Use it in a private repository only: a pull request's code runs on the board.
# Set the repository variable EDGEPRUNE_SOURCE to what pip should install: a git+https URL or a wheel.
name: Latency gate on a Jetson
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: [self-hosted, linux, ARM64, jetson]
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
          python3 -m venv --system-site-packages .gate
          .gate/bin/pip install --upgrade numpy onnx pillow platformdirs pydantic rich scipy tomli typer
          PATH=/usr/local/cuda/bin:$PATH .gate/bin/pip install pycuda
          .gate/bin/pip install --no-deps "$EDGEPRUNE_SOURCE"
          .gate/bin/edgeprune doctor --target jetson
      - name: Gate
        run: >-
          .gate/bin/edgeprune gate deploy/model.onnx --baseline base/deploy/model.onnx
          --target jetson --max-slowdown 5 --max-latency-ms 33 --seconds 180 --junit gate.xml --markdown gate.md
      - name: Add to the job summary
        if: ${{ !cancelled() && hashFiles('gate.md') != '' }}
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate-jetson
          path: gate.xml
