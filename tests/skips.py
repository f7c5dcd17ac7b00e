"""A plugin for CI, loaded by `pytest -p tests.skips`: a skip that is not listed here fails."""

import pytest

# Each test that may skip, and the reason that it must give. CI cannot install these away.
ALLOWED = {
    "test_nor_is_it_after_every_new_file_is_deleted": "this file system has no extended attributes",
    "test_each_is_refused_in_one_line": "needs Linux's limits on a process",
    "test_what_users_really_bring_is_read": "needs Linux's limits on a process",
    "test_systemd_accepts_the_unit": "needs systemd",
}


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_unlisted((yield), item.originalname)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_if_unlisted((yield), collector.name)


def _fail_if_unlisted(report, name):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if ALLOWED.get(name) != reason:
            report.outcome = "failed"
            report.longrepr = f"skipped, and tests/skips.py does not allow it: {reason}"
    return report
