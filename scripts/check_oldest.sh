#!/usr/bin/env bash
# Tests the last commit beside the oldest version of every dependency that pyproject.toml admits.
# Usage: scripts/check_oldest.sh [TESTS]...
source "$(dirname "$0")/fresh_clone.sh"
python3 -m venv env

required=$(grep -E '^(optional-)?dependencies' source/pyproject.toml | grep -oP '"\K[^", ]+(?=")')
if grep -v '>=' <<<"$required"; then
  echo "These dependencies state no oldest version." >&2
  exit 1
fi
# shellcheck disable=SC2046,SC2086
PYSTATE_CUDA=0 env/bin/pip install --quiet ./source ${required//>=/==} \
  $(grep -E '^(cloudpickle|openpyxl|pytest)==' source/requirements-dev.txt)
rm -r source/pystate source/build  # so that the tests can only find the installed package

# The peers need newer versions, so by default the tests that use them are left out.
[ $# -gt 0 ] || set -- tests/{arguments,debugger,trainer} tests/command/test_scan.py \
  tests/gathering/test_{containers,helpers}.py tests/monitor/test_incidents.py -k "not example"
cd source
../env/bin/python -m pytest -q "$@"
