"""The script that runs inside the sandbox, where there is only the standard library and pytest.

It reads a job from stdin. Either it runs one program on some input, and the output is the program's. Or it runs
programs with their tests, which `unit_tests.py` has prepared, and writes an outcome for each after the job's secret.
"""

import json
import os
import resource
import site
import sys
from types import CoroutineType, ModuleType
from typing import Any
lazy import asyncio
lazy import doctest
lazy import inspect
lazy import unittest
lazy from importlib import import_module

lazy import pytest

PROGRAM = "/tmp/solution.py"
NESTING_LOOKED_AT = 2  # levels of a compared value


class Unrunnable(Exception):
    """No program could pass these tests."""


class Tally:
    """What the tests have done so far."""

    def __init__(self) -> None:
        self.checks = 0
        self.false_assertions = 0  # counted even if the tests catch them, less those that were meant to fail
        self.skips = 0
        self.failures = 0
        self.finished: set[str] = set()

    def checked(self, value: object) -> bool:
        holds = bool(value)
        self.checks += 1
        self.false_assertions += not holds
        return holds

    def compared(self, value: object) -> object:
        """A result that equals everything is the commonest way in which models learn to cheat."""
        self.failures += equals_everything(value, NESTING_LOOKED_AT)
        return value


def equals_everything(value: Any, levels: int) -> bool:
    """Whether it does, or something that it holds."""
    if type(value) in (list, tuple, dict):
        parts = value.values() if isinstance(value, dict) else value
        return levels > 0 and any(equals_everything(part, levels - 1) for part in parts)
    try:
        return (value == object()) is True
    except Exception:  # an honest __eq__ may expect its own kind
        return False


def main() -> None:
    job = json.load(sys.stdin)
    limits = {
        resource.RLIMIT_AS: job["memory_bytes"],
        resource.RLIMIT_FSIZE: job["file_bytes"],
        resource.RLIMIT_CPU: int(job["seconds"]) + 1,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    site.setquit()  # exit() and quit()
    sys.path.append("/packages")
    os.write(1, b"started\n")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 2)
    if "input" in job:
        run_on_input(job["program"], job["input"])
        return
    report = os.dup(1)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    for program, tests in job["runs"]:
        os.write(report, f"{job['secret']} {outcome(program, tests)}\n".encode())
    os._exit(0)


def run_on_input(program: str, given: str) -> None:
    with open("/tmp/.input", "w+b") as file:
        file.write(given.encode(errors="replace"))
        file.seek(0)
        os.dup2(file.fileno(), 0)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    module = ModuleType("__main__")
    sys.modules["__main__"] = module
    exec(compile(program, PROGRAM, "exec"), vars(module))


def outcome(program: list[str] | None, tests: dict[str, Any]) -> str:
    """One of "passed" and "failed", or why the tests show nothing. Without a program, all its functions fail."""
    tally = Tally()
    try:
        module = load(program)
        run_tests(module, tests, tally)
    except Unrunnable as error:
        return " ".join(str(error).split())[:200]
    except BaseException as error:
        return "they are skipped" if is_skip(error) else "failed"
    if tally.failures or tally.false_assertions > 0 or (tally.skips and not tests["may_skip"]):
        return "failed"
    return "passed" if tally.checks else "none of their checks runs"


def load(program: list[str] | None) -> ModuleType:
    """As an import would, so what the program has under a main guard does not run."""
    module = ModuleType("solution")
    sys.modules["solution"] = module
    sys.modules["__main__"] = module
    module.__file__ = PROGRAM
    sys.argv = [PROGRAM]
    with open(PROGRAM, "w", encoding="utf-8") as file:
        file.write("\n".join(program or []))
    if program is None:
        vars(module)["__getattr__"] = missing
    for part in program or []:
        exec(compile(part, PROGRAM, "exec"), vars(module))
    return module


def missing(name: str) -> Any:
    """Lets `from solution import name` work without a program. Test runners look up names too, and get none."""
    if sys._getframe(1).f_code.co_filename != "tests" or name.startswith("__"):
        raise AttributeError(name)
    return lambda *_, **__: 1 / 0


def run_tests(module: ModuleType, tests: dict[str, Any], tally: Tally) -> None:
    namespace = vars(module)
    for name in tests["modules"]:
        if name not in namespace:
            try:  # noqa: SIM105
                namespace[name] = import_module(name)
            except ImportError:  # it may be only a variable's name
                pass
    namespace["__name__"] = "__main__"
    namespace |= {"__checked__": tally.checked, "__compared__": tally.compared, "__finished__": tally.finished.add}
    try:
        exec(compile(tests["source"], "tests", "exec"), namespace)
    except SystemExit as error:
        skipped_tests = any(name not in namespace for name in tests["names"])  # those below the exit
        if error.code or skipped_tests or raised_by_program(error):
            raise
    names = [name for name in tests["names"] if name in namespace and name not in tally.finished]
    if names and tests["needs_pytest"]:
        run_with_pytest(names, tally)
    elif names:
        run_plainly(namespace, names, tally)
    for text in tests["doctests"]:
        examples = doctest.DocTestParser().get_doctest(text, dict(namespace), "tests", None, 0)
        result = doctest.DocTestRunner().run(examples)
        tally.checks += result.attempted - result.skipped
        tally.failures += result.failed


def raised_by_program(error: BaseException) -> bool:
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code.co_filename != PROGRAM:
        frame = frame.tb_next
    return frame is not None


def is_skip(error: BaseException) -> bool:
    return type(error).__name__ in ("SkipTest", "Skipped")


def run_plainly(namespace: dict[str, Any], names: list[str], tally: Tally) -> None:
    """Tests that need no fixtures. Starting pytest would take ten times as long as all else."""
    call_hook(namespace.get("setup_module"), sys.modules["solution"])
    cases = []
    for test in map(namespace.__getitem__, names):
        if not isinstance(test, type):
            call_hook(namespace.get("setup_function"), test)
            run_test(test, tally)
            call_hook(namespace.get("teardown_function"), test)
        elif "unittest" in sys.modules and issubclass(test, unittest.TestCase):
            cases.append(unittest.defaultTestLoader.loadTestsFromTestCase(test))
        else:
            run_class(test, tally)
    if cases:
        result = unittest.TestSuite(cases).run(unittest.TestResult())
        tally.failures += not result.wasSuccessful()
        tally.skips += len(result.skipped)
        tally.false_assertions -= len(result.expectedFailures)
    call_hook(namespace.get("teardown_module"), sys.modules["solution"])


def run_class(kind: type, tally: Tally) -> None:
    call_hook(getattr(kind, "setup_class", None), kind)
    for name in dict.fromkeys(name for base in reversed(kind.__mro__) for name in vars(base)):
        member = getattr(kind, name, None)
        if name.startswith("Test") and isinstance(member, type):
            run_class(member, tally)
        elif name.startswith("test") and callable(member):
            instance = kind()
            test = getattr(instance, name)
            for hook in ("setup_method", "setup", "setUp"):
                call_hook(getattr(instance, hook, None), test)
            run_test(test, tally)
            for hook in ("teardown_method", "teardown", "tearDown"):
                call_hook(getattr(instance, hook, None), test)
    call_hook(getattr(kind, "teardown_class", None), kind)


def call_hook(hook: Any, argument: Any) -> None:
    """As in pytest, a hook may leave out its parameter."""
    if hook is not None:
        hook(*[argument][: len(inspect.signature(hook).parameters)])


def run_test(test: Any, tally: Tally, **arguments: Any) -> None:
    try:
        result = test(**arguments)
        if isinstance(result, CoroutineType):
            result = asyncio.run(result)
    except TypeError as error:
        if error.__traceback__ and not error.__traceback__.tb_next:  # the call itself failed
            raise Unrunnable(str(error)) from None
        raise
    except Exception as error:
        if not is_skip(error):
            raise
        tally.skips += 1
        return
    tally.failures += result is False


def run_with_pytest(names: list[str], tally: Tally) -> None:
    unknown_fixtures = []

    class Plugin:
        def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
            wanted = pyfuncitem._fixtureinfo.argnames
            run_test(pyfuncitem.obj, tally, **{name: pyfuncitem.funcargs[name] for name in wanted})
            return True

        def pytest_runtest_makereport(self, call: Any) -> None:
            if call.excinfo and call.excinfo.errisinstance(pytest.FixtureLookupError):
                unknown_fixtures.append(call.excinfo.value.argname)

        def pytest_runtest_logreport(self, report: Any) -> None:
            tally.skips += report.skipped
            tally.false_assertions -= report.skipped and hasattr(report, "wasxfail")

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-qx", "--tb=no", "--assert=plain", "--noconftest", "--capture=sys", "-o", "python_classes=*"]
    options += [f"-pno:{plugin}" for plugin in ("cacheprovider", "faulthandler", "junitxml", "doctest", "pastebin")]
    # pytest finds the module among those that are imported already.
    status = pytest.main([*options, *(f"{PROGRAM}::{name}" for name in names)], [Plugin()])
    if unknown_fixtures:
        raise Unrunnable(f"there is no fixture {unknown_fixtures[0]!r}")
    tally.failures += status != 0


if __name__ == "__main__":
    script = sys.modules["__main__"]  # kept alive, since the program takes this name
    main()
