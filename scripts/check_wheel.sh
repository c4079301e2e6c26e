#!/usr/bin/env bash
# Builds one wheel of the last commit, and tests that same file beside several builds of torch.
# Usage: scripts/check_wheel.sh [TORCH]...
# TORCH is a requirement for pip, or the python of an environment that has torch and may be changed.
# That python must be of the same version as python3, which builds the wheel.
# By default: the oldest torch that pystate admits, and the newest. TESTS= names other tests.
source "$(dirname "$0")/fresh_clone.sh"
python3 -m venv builder
builder/bin/pip wheel --quiet --no-deps --wheel-dir wheel ./source
rm -r source/pystate source/build  # so that the tests can only find the installed package

[ $# -gt 0 ] || set -- "torch==$(grep -oP '"torch>=\K[\d.]+' source/pyproject.toml).*" torch
failed=0
for torch in "$@"; do
  python=$torch
  if [ ! -x "$python" ]; then
    python3 -m venv --clear env
    python=$work/env/bin/python
    "$python" -m pip install --quiet "$torch"
  fi
  # shellcheck disable=SC2046
  "$python" -m pip install --quiet wheel/*.whl \
    $(grep -E '^(accelerate|cloudpickle|pytest|transformers)==' source/requirements-dev.txt)
  "$python" -c "import torch; print('torch', torch.__version__, 'for CUDA', torch.version.cuda)"
  # shellcheck disable=SC2086
  (cd source && "$python" -m pytest -q ${TESTS:-tests/kernels tests/monitor}) || failed=1
  "$python" -m pip uninstall --quiet --yes pystate
done
exit $failed
