"""Runs generated code in bubblewrap: no network, none of the user's files, and caps on the rest.

Each call starts `sandboxed.py` in a sandbox of its own, gives it a job as JSON, and reads what it wrote.
"""

import json
import os
import platform
import secrets
import shutil
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from looplm.rl.unit_tests import UnitTests, prepare_tests
from looplm.util.errors import LooplmError

PASSED = "passed"
FAILED = "failed"

_FILE_BYTES = 16 << 20  # of /tmp, and of the output
_STARTED = b"started\n"
_PYTEST_PACKAGES = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")

# The memory cap holds for one process, and root is exempt from the cap on processes. So the calls that make another,
# or memory outside it, are denied: clone, fork, vfork, clone3, unshare, shmget, msgget, semget and memfd_create.
_DENIED = {  # by machine: its AUDIT_ARCH, and the numbers of those calls
    "x86_64": (0xC000003E, (56, 57, 58, 435, 272, 29, 68, 64, 319)),
    "aarch64": (0xC00000B7, (220, 435, 97, 194, 186, 190, 279)),
}


class Sandbox:
    def __init__(self, seconds: float, megabytes: int) -> None:
        """It is tried at once, so that a machine without one is refused before any work."""
        only = "the code reward runs generated code only in a sandbox"
        if platform.system() != "Linux":
            raise LooplmError(f"{only}, which needs Linux; use WSL 2 or a Linux machine, or --reward FILE.py:NAME")
        bwrap = shutil.which("bwrap")
        if not bwrap:
            raise LooplmError(f"{only}: install bubblewrap (apt install bubblewrap, or dnf install bubblewrap)")
        if platform.machine() not in _DENIED:
            raise LooplmError(f"the code reward's sandbox runs on {' and '.join(_DENIED)}, not {platform.machine()}")
        self._seconds = seconds
        self._memory_bytes = megabytes << 20
        python = os.path.realpath(vars(sys)["_base_executable"])
        self._command = [bwrap, *_isolation(python)]
        self._pytest_mounts = list(_pytest_mounts())
        script = Path(__file__).with_name("sandboxed.py").read_text(encoding="utf-8")
        self._python = [python, "-I", "-S", "-B", "-X", "utf8", "-c", script]
        if not self.passes([], prepare_tests("assert True")):
            raise LooplmError("not even an empty program ends in the sandbox; raise test_seconds or test_megabytes")

    def passes(self, program: list[str], tests: UnitTests) -> bool:
        """Whether checks ran, and all held. The program's parts run one after another."""
        return self._outcomes([(program, vars(tests))]) == [PASSED]

    def without_a_program(self, many: Sequence[UnitTests]) -> list[str]:
        """The outcome of each set of tests where no program is there: FAILED, if they are of any use."""
        outcomes: list[str] = []
        while len(outcomes) < len(many):
            outcomes += self._outcomes([(None, vars(tests)) for tests in many[len(outcomes) :]]) or [FAILED]
        return outcomes

    def output(self, program: str, given: str) -> str | None:
        """What the program prints for this input. None if it fails."""
        status, output = self._run({"program": program, "input": given})
        return output if status == 0 else None

    def _outcomes(self, runs: list[Any]) -> list[str]:
        """Of the runs that ended. A secret is the proof, since a program could print anything, or exit with 0."""
        secret = secrets.token_hex()
        _, output = self._run({"runs": runs, "secret": secret}, any(tests["needs_pytest"] for _, tests in runs))
        return [line.removeprefix(secret).strip() for line in output.splitlines() if line.startswith(secret)]

    def _run(self, job: dict[str, Any], with_pytest: bool = False) -> tuple[int | None, str]:
        """The exit status, which is None if the time ran out, and the output."""
        job = job | {"seconds": self._seconds, "memory_bytes": self._memory_bytes, "file_bytes": _FILE_BYTES}
        mounts = [*(self._pytest_mounts if with_pytest else ()), "--remount-ro", "/dev", "--remount-ro", "/"]
        # The output is opened to append, so a program cannot seek back over the mark.
        with TemporaryFile() as given, TemporaryFile() as rules, TemporaryFile("a+b") as written:
            for file, content in ((given, json.dumps(job).encode()), (rules, _seccomp_filter())):
                file.write(content)
                file.seek(0)
            with subprocess.Popen(
                [*self._command, *mounts, "--seccomp", str(rules.fileno()), *self._python],
                stdin=given,
                stdout=written,
                stderr=subprocess.STDOUT,
                env={},
                pass_fds=[rules.fileno()],
                start_new_session=True,  # Ctrl-C lets the step end, and must not fail the programs that are running
            ) as process:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(self._seconds)
                status = process.poll()
                process.kill()
            written.seek(0)
            output = written.read(_FILE_BYTES)
        if status is not None and _STARTED not in output:
            cause = " ".join(output.decode(errors="replace").split())[:300]
            raise LooplmError(f"bubblewrap cannot make its sandbox here (it needs user namespaces): {cause}")
        return status, output.partition(_STARTED)[2].decode(errors="replace")


def _isolation(python: str) -> Iterator[str]:
    """bubblewrap's options."""
    yield from ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
    yield from ("--size", str(_FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp", "--dev", "/dev")
    libraries = os.path.join(sys.base_prefix, "lib")
    for path in ("/usr/lib", "/usr/lib64", "/lib", "/lib64", libraries, sysconfig.get_path("stdlib"), python):
        for name in (path, os.path.realpath(path)):
            yield from ("--ro-bind-try", name, name)
    yield from ("--setenv", "LD_LIBRARY_PATH", libraries)


def _pytest_mounts() -> Iterator[str]:
    for package in map(find_spec, _PYTEST_PACKAGES):
        if package and package.origin:
            path = os.path.dirname(package.origin) if package.submodule_search_locations else package.origin
            yield from ("--ro-bind", path, f"/packages/{os.path.basename(path)}")


def _seccomp_filter() -> bytes:
    """A classic BPF program. Each instruction is (code, jump if true, jump if false, operand)."""
    load = 0x20
    if_equal = 0x15
    if_at_least = 0x35
    give = 0x06
    architecture, calls = _DENIED[platform.machine()]
    program = [(load, 0, 0, 4), (if_equal, 0, len(calls) + 3, architecture), (load, 0, 0, 0)]
    program += [(if_at_least, len(calls) + 1, 0, 1 << 30)]  # x32, which numbers the same calls otherwise
    program += [(if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    program += [(give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x00050001)]  # allow; fail with EPERM
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
