"""A pytest plugin for skips. Long tests skip unless they are asked for, and in CI only these may skip."""

import os

import pytest

NOT_ASKED_FOR = "set FNMESH_LONG_TESTS=1"
EXPECTED = {
    NOT_ASKED_FOR,
    "needs a GPU",
    "no mount namespace can be made here",
    "no network namespace can be made here",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with FNMESH_LONG_TESTS=1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not os.environ.get("FNMESH_LONG_TESTS"):
        pytest.skip(NOT_ASKED_FOR)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_unexpected((yield))


def _failed_if_unexpected(report):
    if report.skipped and os.environ.get("FNMESH_EXPECTED_SKIPS_ONLY"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in EXPECTED:
            report.outcome, report.longrepr = "failed", f"tests/skips.py does not expect this skip: {reason}"
    return report
