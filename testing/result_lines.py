"""A pytest plugin for `scripts/gpu_check.py`. It reports each test as it ends, as a line of JSON."""

import json
import os
import sys


def pytest_addoption(parser):
    parser.addoption("--result-lines", type=int, metavar="FD", help="write each test's outcome here")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Controller(config.getoption("result_lines")))


class Controller:
    def __init__(self, descriptor):
        os.set_inheritable(descriptor, False)
        self._file = os.fdopen(descriptor, "w")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = report.longrepr[2] if report.skipped else crash.message if crash else report.longreprtext
            line = [report.nodeid, report.outcome, reason.partition("\n")[0][:200]]
            print(json.dumps(line), file=self._file, flush=True)


class Worker:
    def pytest_runtest_logfinish(self):
        """After an illegal access nothing works on the card, so a fresh worker must take over."""
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)
