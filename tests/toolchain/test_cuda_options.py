"""How the build decides on CUDA, tried on the CMake code itself."""

import os
import subprocess

import pytest

from tests.helpers import ROOT

CUDA_12 = "sm_50 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90"
CUDA_13 = "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_110 sm_120 sm_121"


def cmake(*arguments, **env):
    result = subprocess.run(
        ["cmake", *map(str, arguments)], env={**os.environ, **env}, capture_output=True, text=True
    )
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def choose(tmp_path, requested, local, known):
    script = tmp_path / "choose.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        include("{ROOT}/cmake/CudaArchitectures.cmake")
        choose_cuda_architectures(chosen "{requested}" "{local}" "{known}")
        message("${{chosen}}")
    """)
    return cmake("-P", script)


@pytest.mark.parametrize(
    ("requested", "local", "known", "expected"),
    [
        ("", "", CUDA_13, "75-real;80-real;90-real;100-real;120-real;120-virtual"),
        ("", "", CUDA_12, "75-real;80-real;90-real;90-virtual"),
        ("", "9.0\n9.0\n", CUDA_13, "90-real;90-virtual"),
        ("", "12.0\n", CUDA_12, "90-virtual"),
        ("8.0;9.0a+PTX", "7.5\n", CUDA_13, "80-real;90a-real;90a-virtual"),
        ("6.0 6.1+PTX 7.0", "", f"sm_60 sm_61 {CUDA_12}", "70-real"),
        ("", "6.1\n8.6\n", f"sm_61 {CUDA_12}", "86-real;86-virtual"),
        ("Pascal", "6.0\n", f"sm_60 {CUDA_12}", "75-real;80-real;90-real;90-virtual"),
        ("Ampere", "", CUDA_13, "80-real;86-real;86-virtual"),
    ],
)
def test_architectures(tmp_path, requested, local, known, expected):
    assert choose(tmp_path, requested, local, known) == (0, expected)


@pytest.mark.parametrize(("requested", "advice"), [("sm_80", "Write it like"), ("7.0", "not know")])
def test_a_bad_architecture_is_named(tmp_path, requested, advice):
    status, output = choose(tmp_path, requested, "", CUDA_13)
    assert status != 0
    assert f"holds '{requested}'" in output
    assert advice in output


@pytest.mark.parametrize(
    ("wanted", "succeeds", "message"),
    [
        ("", True, "Building without CUDA kernels: nvcc was not found"),
        ("1", False, "PYSTATE_CUDA=1, but nvcc was not found"),
        ("yes", False, "PYSTATE_CUDA is 'yes'"),
    ],
)
def test_without_nvcc(wanted, succeeds, message):
    status, output = decide(PYSTATE_CUDA=wanted, CUDACXX="/no/such/nvcc")
    assert (status == 0) == succeeds
    assert message in output


def test_zero_does_not_look_for_nvcc():
    assert decide(PYSTATE_CUDA="0", CUDACXX="/no/such/nvcc") == (0, "")


def decide(**env):
    return cmake("-P", ROOT / "cmake" / "Cuda.cmake", **env)
