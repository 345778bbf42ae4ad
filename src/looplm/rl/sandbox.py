"""Runs generated code against its tests in bubblewrap: no network, none of the user's files, and caps on the rest."""

import json
import os
import platform
import secrets
import shutil
import struct
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from looplm.util.errors import LooplmError

_INSTALL = "install bubblewrap (apt install bubblewrap, or dnf install bubblewrap), which needs Linux"
_SCRATCH_BYTES = 16 << 20
_STARTED = b"started\n"

# The memory cap holds for one process, and root is exempt from the cap on processes. So the calls that make another,
# or memory outside it, are denied: clone, fork, vfork, clone3, unshare, shmget, msgget, semget and memfd_create.
_DENIED = {  # by machine: its AUDIT_ARCH, and the numbers of those calls
    "x86_64": (0xC000003E, (56, 57, 58, 435, 272, 29, 68, 64, 319)),
    "aarch64": (0xC00000B7, (220, 435, 97, 194, 186, 190, 279)),
}


class Sandbox:
    def __init__(self, seconds: float, megabytes: int) -> None:
        """It is tried at once, so that a machine without one is refused before any work."""
        if not (bwrap := shutil.which("bwrap")):
            raise LooplmError(f"the code reward runs generated code only in a sandbox: {_INSTALL}")
        if platform.machine() not in _DENIED:
            raise LooplmError(f"the code reward's sandbox runs on {' and '.join(_DENIED)}, not {platform.machine()}")
        self._seconds, self._bytes = seconds, megabytes << 20
        python, libraries = os.path.realpath(vars(sys)["_base_executable"]), os.path.join(sys.base_prefix, "lib")
        readable = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", libraries, sysconfig.get_path("stdlib"), python]
        self._command = [
            *(bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *("--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp", "--dev", "/dev"),
            *(word for path in readable for name in (path, os.path.realpath(path)) for word in _bound(name)),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--setenv", "LD_LIBRARY_PATH", libraries),
        ]
        self._python = [python, "-I", "-S", "-B", "-c", Path(__file__).with_name("sandboxed.py").read_text()]
        if not self.passes("", ""):
            raise LooplmError("not even an empty program ends in the sandbox; raise test_seconds or test_megabytes")

    def passes(self, program: str, tests: str) -> bool:
        """Whether the tests ran to their end. A secret is the proof, since a program could just exit with 0."""
        secret = secrets.token_hex()
        job = {"program": program, "tests": tests, "secret": secret, "seconds": self._seconds, "bytes": self._bytes}
        with TemporaryFile(buffering=0) as given, TemporaryFile(buffering=0) as rules:
            for file, content in ((given, json.dumps(job).encode()), (rules, _seccomp_filter())):
                file.write(content)
                file.seek(0)
            command = [*self._command, "--seccomp", str(rules.fileno()), *self._python]
            with subprocess.Popen(
                command,
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={},
                pass_fds=[rules.fileno()],
                start_new_session=True,  # Ctrl-C lets the step end, and must not fail the programs that are running
            ) as process:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(self._seconds)  # nothing is read until then, so a flood of output only blocks
                late = process.poll() is None
                process.kill()
                assert process.stdout
                output = b"" if late else process.stdout.read(4096)
        if not late and _STARTED not in output:
            cause = " ".join(output.decode(errors="replace").split())[:300]
            raise LooplmError(f"bubblewrap cannot make its sandbox here (it needs user namespaces): {cause}")
        return secret.encode() in output


def _bound(path: str) -> tuple[str, ...]:
    return "--ro-bind-try", path, path


def _seccomp_filter() -> bytes:
    """A classic BPF program. Each instruction is (code, jump if true, jump if false, operand)."""
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    architecture, calls = _DENIED[platform.machine()]
    program = [(load, 0, 0, 4), (if_equal, 0, len(calls) + 3, architecture), (load, 0, 0, 0)]
    program += [(if_at_least, len(calls) + 1, 0, 1 << 30)]  # x32, which numbers the same calls otherwise
    program += [(if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    program += [(give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x00050001)]  # allow; fail with EPERM
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
