# Sourced by the check scripts. It enters a temporary folder, $work, which holds a clone of the
# last commit as source/ and is removed on exit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" source
