# Add to .gitlab-ci.yml. Needs a shell runner, tagged jetson, on a board with JetPack 6 or later.
# Use it in a private project only: a merge request's code runs on the board.
# Set the CI/CD variable EDGEPRUNE_SOURCE to what pip should install: a git+https URL or a wheel.
latency-gate-jetson:
  tags: [jetson]
  resource_group: jetson  # one job on the board at a time
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - python3 -m venv --system-site-packages .gate
    - .gate/bin/pip install --upgrade numpy onnx pillow platformdirs pydantic rich scipy tomli typer
    - PATH=/usr/local/cuda/bin:$PATH .gate/bin/pip install pycuda
    - .gate/bin/pip install --no-deps "$EDGEPRUNE_SOURCE"
    - .gate/bin/edgeprune doctor --target jetson
    - git fetch --depth 1 origin "$CI_MERGE_REQUEST_DIFF_BASE_SHA"
    - git worktree add --force --detach base FETCH_HEAD
    - >-
      .gate/bin/edgeprune gate deploy/model.onnx --baseline base/deploy/model.onnx
      --target jetson --max-slowdown 5 --max-latency-ms 33 --seconds 180 --junit gate.xml --markdown gate.md
  artifacts:
    when: always
    paths: [gate.md]
    reports:
      junit: gate.xml
