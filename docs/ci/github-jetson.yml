# Copy to .github/workflows/. Fails a pull request that makes deploy/model.onnx over 5% slower, or slower than 33 ms.
# Needs one runner, labelled jetson, on a board with JetPack 6 or later.
# Use it in a private repository only: a pull request's code runs on the board.
# Set the repository variable EDGEPRUNE_SOURCE to edgeprune without PyTorch, as pip should install it: its wheel, or
# git+https://HOST/edgeprune.git@TAG#subdirectory=distributions/harness
# To fail a loss of over 1 point of accuracy too, set GATE_DATA to the data's path, and keep the build's
# preprocess.json beside the model.
name: Latency gate on a Jetson
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: [self-hosted, linux, ARM64, jetson]
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - name: Check out the baseline
        uses: actions/checkout@v7
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          lfs: true
      - name: Install edgeprune without torch
        env:
          EDGEPRUNE_SOURCE: ${{ vars.EDGEPRUNE_SOURCE }}
        run: |
          python3 -m venv --system-site-packages .gate
          .gate/bin/pip install "$EDGEPRUNE_SOURCE"
          PATH=/usr/local/cuda/bin:$PATH .gate/bin/pip install pycuda
          .gate/bin/edgeprune doctor --target jetson
      - name: Gate
        env:
          GATE_DATA: ${{ vars.GATE_DATA }}
        run: |
          # The change that first adds the model has no baseline.
          set --
          if [ -e base/deploy/model.onnx ]; then
            set -- --baseline base/deploy/model.onnx --max-slowdown 5 ${GATE_DATA:+--data "$GATE_DATA" --max-drop 1}
          fi
          .gate/bin/edgeprune gate deploy/model.onnx --target jetson --max-latency-ms 33 --seconds 180 "$@" --junit gate.xml --markdown gate.md
      - name: Add to the job summary
        if: ${{ !cancelled() && hashFiles('gate.md') != '' }}
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gate-jetson
          path: gate.xml
