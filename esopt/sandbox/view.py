"""What a sandbox sees: the system's programs, this interpreter with its packages, and the files chosen for it."""

import os
import site
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path

from esopt.errors import EsoptError
from esopt.sandbox import supervisor

VENV = "/sandbox"
SUPERVISOR = f"{VENV}/supervisor.py"
WORKSPACE = "/workspace"
ENVIRONMENT = {
    "PATH": f"{VENV}/bin:/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # so that a command gives the same output when its episode is played again
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")},
    "OMP_THREAD_LIMIT": "1",
}
# Not the whole of /usr: container images often keep the user's own code in /usr/src.
SYSTEM = [
    *(f"{root}/{name}" for root in ("", "/usr", "/usr/local") for name in ("bin", "lib", "lib64")),
    *("/usr/libexec", "/usr/share", "/usr/local/share", "/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache"),
]


def mounts(files: Mapping[str, str | os.PathLike[str]], disk: int, readable: Callable[[bytes], str]) -> list[str]:
    """bwrap's options. `readable` gives a descriptor from which bwrap can read some content."""
    options = ["--proc", "/proc", "--dev", "/dev"]
    for folder in supervisor.WRITABLE:
        options += ["--perms", "0777", "--size", str(disk), "--tmpfs", folder]
    for path in SYSTEM:
        options += ["--ro-bind-try", path, path]
    options += _python(readable)
    for inside, outside in files.items():
        if not Path(outside).exists():
            raise EsoptError(f"There is no {outside} to show in the sandbox.")
        options += _shown(Path(outside).resolve(), Path(WORKSPACE, inside))
    return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKSPACE]


def _shown(outside: Path, inside: Path) -> list[str]:
    return ["--dir", str(inside.parent), "--ro-bind", str(outside), str(inside)]  # else the parents get mode 700


def _python(readable: Callable[[bytes], str]) -> list[str]:
    """A virtual environment of our own. The user's is not shown whole, since it may be their project or their home."""
    interpreter = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    libraries = Path(os.__file__).parents[1].resolve()  # the standard library, libpython, and conda's shared libraries
    known = {*site.getsitepackages(), site.getusersitepackages()}
    packages = [Path(path).resolve() for path in sys.path if path in known and Path(path).is_dir()]
    options = _shown(Path(supervisor.__file__), Path(SUPERVISOR))
    for path in (interpreter, libraries, *packages):
        if not any(map(path.is_relative_to, SYSTEM)):
            options += _shown(path, path)
    for name in ("python", "python3"):
        options += ["--symlink", str(interpreter), f"{VENV}/bin/{name}"]
    own_packages = sysconfig.get_path("purelib", "posix_venv", {"base": VENV})
    texts = {
        f"{VENV}/pyvenv.cfg": f"home = {interpreter.parent}\ninclude-system-site-packages = false\n",
        f"{own_packages}/packages.pth": "".join(f"import site; site.addsitedir({str(p)!a})\n" for p in packages),
    }
    for name, text in texts.items():
        options += ["--perms", "0444", "--file", readable(text.encode()), name]
    return options
