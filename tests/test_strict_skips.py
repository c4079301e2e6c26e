"""CI must not pass because a missing package has skipped its tests."""

import shutil
import sys

from tests.helpers import ROOT, run

TESTS = """
import pytest

def test_in_the_body():
    pytest.importorskip("not_installed")

@pytest.mark.skipif(True, reason="another platform")
def test_for_a_platform():
    pass
"""


def test_a_missing_package_fails_and_another_platform_is_skipped(tmp_path):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest; pytest.importorskip('not_installed')")
    command = "-m", "pytest", "--strict-skips", "--continue-on-collection-errors"
    result = run(sys.executable, *command, cwd=tmp_path, check=False)
    assert "1 failed, 1 skipped, 1 error" in result.stdout
