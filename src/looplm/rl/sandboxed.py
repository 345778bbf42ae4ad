"""The script that runs inside the sandbox, where there is only the standard library."""

import json
import os
import resource
import sys
from types import FunctionType
from typing import Any


def main() -> None:
    job, report, nowhere = json.load(sys.stdin), os.dup(1), os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    caps = {"AS": job["bytes"], "CPU": int(job["seconds"]) + 1, "NOFILE": 64, "CORE": 0}
    for name, cap in caps.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (cap, cap))
    os.write(report, b"started\n")
    module = sys.modules["solution"] = type(sys)("solution")
    exec(compile(job["program"], "solution", "exec"), vars(module))
    before = dict(vars(module))
    exec(compile(job["tests"], "tests", "exec"), vars(module))
    for name, value in list(vars(module).items()):
        if value is not before.get(name):
            run_if_test(name, value)
    os.write(report, job["secret"].encode())
    os._exit(0)


def run_if_test(name: str, value: Any) -> None:
    """Tests that are only defined, as for pytest or unittest, would otherwise always pass."""
    unittest = sys.modules.get("unittest")
    if isinstance(value, FunctionType) and name.startswith("test"):
        value()
    elif isinstance(value, type) and unittest and issubclass(value, unittest.TestCase):
        assert unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult()).wasSuccessful()
    elif isinstance(value, type) and name.startswith("Test"):
        for method in (each for each in dir(value) if each.startswith("test")):
            getattr(value(), method)()


if __name__ == "__main__":
    main()
