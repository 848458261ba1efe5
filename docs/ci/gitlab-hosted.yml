# Add to .gitlab-ci.yml. Fails a merge request that makes deploy/model.onnx over 5% slower on a CPU.
# Set the CI/CD variable EDGEPRUNE_SOURCE to what pip should install: a git+https URL or a wheel.
latency-gate:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - python3 -m venv .gate
    - .gate/bin/pip install numpy onnx onnxruntime pillow platformdirs pydantic rich scipy tomli typer
    - .gate/bin/pip install --no-deps "$EDGEPRUNE_SOURCE"
    - git fetch --depth 1 origin "$CI_MERGE_REQUEST_DIFF_BASE_SHA"
    - git worktree add --force --detach base FETCH_HEAD
    - >-
      .gate/bin/edgeprune gate deploy/model.onnx --baseline base/deploy/model.onnx
      --target cpu --max-slowdown 5 --junit gate.xml --markdown gate.md
  artifacts:
    when: always
    paths: [gate.md]
    reports:
      junit: gate.xml
