# Add to .gitlab-ci.yml. Fails a merge request that makes deploy/model.onnx over 5% slower on a CPU, or over 100 MB.
# Set the CI/CD variable EDGEPRUNE_SOURCE to edgeprune without PyTorch, as pip should install it: its wheel, or
# git+https://HOST/edgeprune.git@TAG#subdirectory=distributions/harness
# To fail a loss of over 1 point of accuracy too, set GATE_DATA to the data's path, and keep the build's
# preprocess.json beside the model.
latency-gate:
  image: python:3.14  # ONNX Runtime has no build for 3.15 yet
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - python3 -m venv .gate
    - .gate/bin/pip install "$EDGEPRUNE_SOURCE"
    - git fetch --depth 1 origin "$CI_MERGE_REQUEST_DIFF_BASE_SHA"
    - git worktree add --force --detach base FETCH_HEAD
    - |
      # The change that first adds the model has no baseline.
      set --
      if [ -e base/deploy/model.onnx ]; then
        set -- --baseline base/deploy/model.onnx --max-slowdown 5 ${GATE_DATA:+--data "$GATE_DATA" --max-drop 1}
      fi
      .gate/bin/edgeprune gate deploy/model.onnx --target cpu --max-size-mb 100 "$@" --junit gate.xml --markdown gate.md
  artifacts:
    when: always
    paths: [gate.md]
    reports:
      junit: gate.xml
