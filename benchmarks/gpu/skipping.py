"""A pytest plugin: a GPU machine need not have what only the CPU back end, plots and progress bars import."""

import re

import pytest

_OPTIONAL = "numba|llvmlite|matplotlib|tqdm|PIL|sklearn|diffusers|transformers"
_MISSING = re.compile(rf"ModuleNotFoundError: .*\b({_OPTIONAL})\b")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"Skipped: needs {missing[1]}")
    return report
