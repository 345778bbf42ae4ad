"""Prepares a problem's Python tests, so that each of them runs and the sandbox can tell that it did.

Tests that are only defined would always pass. So the source is read once, before training. The functions and classes
that nothing calls are listed for the runner in `sandboxed.py`, and each check is made to report to it.
"""

import ast
import doctest
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from looplm.util.errors import LooplmError

type _Function = ast.FunctionDef | ast.AsyncFunctionDef

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IMPORTABLE = {*sys.stdlib_module_names, "pytest", "solution", "__main__"}
_CHECKING_CALLS = ("assert", "fail", "raises", "warns")  # how their names begin
_PARALLEL = {"threading.Thread", "threading.Timer", "multiprocessing.Process", "multiprocessing.Pool"}
_PARALLEL |= {"subprocess.run", "subprocess.Popen", "subprocess.check_output", "asyncio.to_thread"}
_RUNNERS = ("unittest", "pytest")


@dataclass(frozen=True)
class UnitTests:
    source: str
    names: list[str]  # of the functions and classes to run once the source has
    doctests: list[str]
    modules: list[str]  # that the source uses without importing them
    uses: list[str]  # every name that it reads, which the program's are among
    needs_pytest: bool
    may_skip: bool  # if not, a skipped test is the program's doing


def prepare_tests(source: str, entry_point: str | None = None) -> UnitTests:
    """`entry_point` is what HumanEval's `check(candidate)` is called on."""
    tree = _parsed(textwrap.dedent(source) if source.startswith((" ", "\t")) else source)
    uses = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    imports = set(_imports(tree.body))
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    owners = {node.value.id for node in attributes if isinstance(node.value, ast.Name)}
    aliases = {alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    foreign = imports - _IMPORTABLE
    if foreign:
        there = "only the standard library, pytest, and the program as 'solution'"
        raise LooplmError(f"the tests import {min(foreign)!r:.40}, and the sandbox has {there}")
    parallel = {ast.unparse(node) for node in attributes if isinstance(node.value, ast.Name)} & _PARALLEL
    if parallel:
        raise LooplmError(f"the tests use {min(parallel)}, and the sandbox has one process with one thread")

    _WithoutMainCalls(_main_calls(tree)).visit(tree)
    _refuse_unawaited(tree)
    doctests = _doctests(tree) if "doctest" in uses | imports or not _has_check(tree) else []
    if not doctests and not _has_check(tree):
        raise LooplmError("the tests assert nothing, so any program would pass")
    needs_pytest = "pytest" in imports | owners or any(map(_takes_fixtures, _definitions(tree.body)))
    if needs_pytest and not find_spec("pytest"):
        raise LooplmError("the tests need pytest: pip install pytest")
    names = _collect(tree, uses, entry_point)
    if not re.search(r"\bANY\b|__eq__", source):  # or the tests may have their own value that equals everything
        _watch_comparisons(tree)
    _Reporting().visit(tree)
    return UnitTests(
        source=ast.unparse(ast.fix_missing_locations(tree)),
        names=names,
        doctests=doctests,
        modules=sorted(owners & _IMPORTABLE - imports),
        uses=sorted(uses | aliases | {entry_point or ""}),
        needs_pytest=needs_pytest,
        may_skip="skip" in source.lower() or "xfail" in source,
    )


def is_python(source: str) -> bool:
    try:
        _compiled(source)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return False
    return True


def _compiled(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # such as for "\d"
        compile(source, "tests", "exec", dont_inherit=True)  # finds more than parsing does
        return ast.parse(source, "tests")


def _parsed(source: str) -> ast.Module:
    try:
        return _compiled(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        if source.lstrip().startswith(">>>"):
            return ast.parse(repr(source))  # a docstring
        raise LooplmError(f"the tests must be Python, as text or a list of lines: {error}") from None


def _imports(nodes: list[ast.stmt] | Iterator[ast.AST]) -> Iterator[str]:
    """The packages that must be there. One that is imported under `try` need not be."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "").partition(".")[0]
        elif isinstance(node, ast.Try):
            yield from (name for name in _imports(node.body) if name in _IMPORTABLE)
        else:
            yield from _imports(ast.iter_child_nodes(node))


def _doctests(tree: ast.Module) -> list[str]:
    documented = [node for node in ast.walk(tree) if isinstance(node, (ast.Module, ast.ClassDef, *_FUNCTIONS))]
    texts = [ast.get_docstring(node, clean=False) or "" for node in documented]
    try:
        return [text for text in texts if doctest.DocTestParser().get_examples(text, "tests")]
    except ValueError as error:
        raise LooplmError(f"the doctests cannot be read: {error}") from None


def _called(node: ast.AST | None) -> str:
    """The last part of the name that is called, if the node is a call."""
    if not isinstance(node, ast.Call):
        return ""
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _fails(statement: ast.stmt) -> bool:
    """Whether it always fails a test."""
    match statement:
        case ast.Raise():
            return "Skip" not in ast.unparse(statement)
        case ast.Assert(test=ast.Constant(value=value)):
            return not value
        case ast.Expr(value=ast.Call(args=[ast.Constant(value=status)]) as call) if _called(call) == "exit":
            return bool(status)
        case ast.Expr(value=call):
            return _called(call) == "fail"
    return False


def _is_check(node: ast.AST) -> bool:
    """An assertion in any form but `assert`. A branch that fails is one too, since a right program goes round it."""
    match node:
        case ast.If() | ast.Try():
            handled = [each for handler in getattr(node, "handlers", []) for each in handler.body]
            return any(map(_fails, [*node.body, *node.orelse, *handled]))
        case ast.With():
            return any(_called(item.context_expr).startswith(_CHECKING_CALLS) for item in node.items)
        case ast.Expr() | ast.Assign() | ast.Return():
            return _called(node.value).startswith(_CHECKING_CALLS)
    return False


def _has_check(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Assert) or _is_check(each) for each in ast.walk(node))


def _definitions(nodes: list[ast.stmt] | Iterator[ast.AST]) -> Iterator[_Function | ast.ClassDef]:
    """Those of one scope, under a main guard too."""
    for node in nodes:
        if isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
            yield node
        else:
            yield from _definitions(ast.iter_child_nodes(node))


def _required(function: _Function) -> list[str]:
    positional = [*function.args.posonlyargs, *function.args.args]
    return [each.arg for each in positional[: len(positional) - len(function.args.defaults)]]


def _takes_fixtures(node: _Function | ast.ClassDef, bound: int = 0) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(_takes_fixtures(each, bound=1) for each in _definitions(node.body))
    fixtures = {"tmp_path", "tmpdir", "capsys", "capfd", "caplog", "monkeypatch", "recwarn", "subtests", "request"}
    return node.name.startswith("test") and not fixtures.isdisjoint(_required(node)[bound:])


def _collect(tree: ast.Module, uses: set[str], entry_point: str | None) -> list[str]:
    """The names of the tests to run.

    One that nothing refers to gets a name of its own, or it could hide another test, or a function of the program.
    """
    definitions = list(_definitions(tree.body))
    bases = {ast.unparse(base) for node in definitions if isinstance(node, ast.ClassDef) for base in node.bases}
    names = []
    for index, node in enumerate(definitions):
        if isinstance(node, ast.ClassDef):
            if _is_test_class(node, bases):
                node.name = node.name if node.name in uses else f"Test_{index}_{node.name}"
                names.append(node.name)
        elif node.name in uses:
            if node.name.startswith("test") and not _required(node):  # it may not be called after all
                node.body += ast.parse(f"__finished__({node.name!r})").body
                names.append(node.name)
        elif _is_test_function(node):
            name = f"test_{index}_{node.name}"
            names.append(name)
            if _takes_the_program(node):
                if not entry_point:
                    raise LooplmError(f"nothing calls the tests' {node.name}(); name its argument in 'entry_point'")
                tree.body += _parsed(f"def {name}(): return _{name}({entry_point})").body
                name = f"_{name}"
            node.name = name
    return list(dict.fromkeys(names))


def _is_test_class(node: ast.ClassDef, bases: set[str]) -> bool:
    """It also renames a method that a later one would hide."""
    methods = [each for each in _definitions(node.body) if each.name.startswith(("test", "Test"))]
    for index, method in enumerate(methods):
        _refuse_generator(method)
        if any(later.name == method.name for later in methods[index + 1 :]):
            method.name += f"_{index}"
    if any("Test" in ast.unparse(base) for base in node.bases):
        return True
    if node.name.startswith("Test"):
        return bool(methods or node.bases)
    return node.name not in bases and any(map(_has_check, methods))  # a mixin's tests run in its subclasses


def _is_test_function(node: _Function) -> bool:
    """Of one that nothing refers to. With several parameters, it is a helper that these tests do not use."""
    is_fixture = any("fixture" in ast.unparse(each) for each in node.decorator_list)
    if is_fixture or node.name.lower().startswith(("setup", "teardown")):
        return False
    is_test = node.name.startswith(("test", "check")) or (_has_check(node) and len(_required(node)) < 2)
    if is_test:
        _refuse_generator(node)
    return is_test


def _takes_the_program(node: _Function) -> bool:
    """As HumanEval's `check(candidate)` does. The parameters of other tests are for fixtures and decorators."""
    required = _required(node)
    if not node.name.startswith("test"):
        return len(required) == 1 and not node.decorator_list
    return required == ["candidate"] and not node.decorator_list


def _refuse_generator(node: _Function | ast.ClassDef) -> None:
    inner = {id(each) for definition in _definitions(node.body) for each in ast.walk(definition)}
    if any(isinstance(each, ast.Yield | ast.YieldFrom) and id(each) not in inner for each in ast.walk(node)):
        raise LooplmError(f"the test {node.name} yields, so its body would never run")


def _refuse_unawaited(tree: ast.Module) -> None:
    """Where the tests' own code, or a plain `TestCase`, calls an async check as if it were not one."""
    called = {_called(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    unawaited = []
    for node in _definitions(tree.body):
        if isinstance(node, ast.ClassDef):
            if node.bases and all(ast.unparse(base).rpartition(".")[2] == "TestCase" for base in node.bases):
                unawaited += [method for method in _definitions(node.body) if method.name.startswith("test")]
        elif node.name in called and (_required(node) or not node.name.startswith("test")):  # `_collect` runs others
            unawaited.append(node)
    for node in unawaited:
        if isinstance(node, ast.AsyncFunctionDef) and not node.decorator_list and _has_check(node):
            raise LooplmError(f"the test {node.name} is async and nothing awaits it, so its body would never run")


def _main_calls(tree: ast.Module) -> set[str]:
    """The names by which the source can call `unittest.main` and `pytest.main`."""
    names = {f"{runner}.main" for runner in _RUNNERS}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {f"{alias.asname}.main" for alias in node.names if alias.name in _RUNNERS and alias.asname}
        elif isinstance(node, ast.ImportFrom) and node.module in _RUNNERS:
            names |= {alias.asname or "main" for alias in node.names if alias.name == "main"}
    return names


class _WithoutMainCalls(ast.NodeTransformer):
    """The runner does their work, and sees the result. A comparison that stands alone is meant as an assertion."""

    def __init__(self, main_calls: set[str]) -> None:
        self._main_calls = main_calls

    def visit_Module(self, node: ast.Module) -> ast.AST:
        for index, statement in enumerate(node.body):
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
                node.body[index] = ast.Assert(statement.value)
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr | ast.Raise) -> ast.AST:
        calls = [ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)]
        return ast.Pass() if self._main_calls.intersection(calls) else node

    visit_Raise = visit_Expr


def _watch_comparisons(tree: ast.Module) -> None:
    """Passes the values that assertions compare through the runner's `__compared__`."""

    def watched(value: ast.expr) -> ast.expr:
        return value if isinstance(value, ast.Constant | ast.Starred) else ast.Call(ast.Name("__compared__"), [value])

    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Call) and _called(node).startswith("assert"):
            node.args = list(map(watched, node.args))
        elif isinstance(node, ast.Assert):
            for comparison in [each for each in ast.walk(node.test) if isinstance(each, ast.Compare)]:
                comparison.left = watched(comparison.left)
                comparison.comparators = list(map(watched, comparison.comparators))


class _Reporting(ast.NodeTransformer):
    """Passes each assertion's value through the runner's `__checked__`, and calls that before any other check."""

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        if isinstance(node, ast.expr):  # which holds no statement
            return node
        is_check = _is_check(node)
        self.generic_visit(node)
        if isinstance(node, ast.Assert):
            if isinstance(node.test, ast.Tuple) and node.test.elts:  # `assert (holds, message)` could never fail
                node.test = node.test.elts[0]
            node.test = ast.Call(ast.Name("__checked__"), [node.test])
        return [ast.parse("__checked__(True)").body[0], node] if is_check else node
