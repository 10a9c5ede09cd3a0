"""An audit hook that logs which files an environment opens, and which modules it loads.

An event is the environment's if `AccessLog.call` is on the stack, or was when the thread started.
So a step that opens nothing pays for one function call. Native code and subprocesses open files
without an event.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypedDict, TypeVar

from ...core import errors
from .checksums import checksum, entry_checksum

T = TypeVar("T")
MOST_FILES = 1000
_MOST_VERSIONS = 3
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
_SITE_FOLDERS = ("site-packages", "dist-packages")
_CACHE_FILE = re.compile(r"\.(cache|lock|pid)$|[/_.-]cache\.(?!py$|so$)\w+$", re.IGNORECASE)
_SYSTEM = (
    *("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/var/run/", "/var/cache/", "/lib/", "/lib64/"),
    *("/usr/lib", "/usr/share/", "/usr/local/lib/", "/usr/local/share/fonts/", "/System/"),
)
# Rollyard's own code: one installed folder, or the top-level folders of a checkout.
_OWN = (
    f"{Path(errors.__file__).resolve().parents[1]}/",
    *(
        f"{Path(__file__).resolve().parents[2] / layer}/"
        for layer in ("agents", "envs", "flows", "infra", "tasks")
    ),
)


class Accesses(TypedDict):
    """The files and libraries that an environment has used.

    A path is relative if it lies in the working directory, and a folder's ends in a slash.
    """

    read: dict[str, list[str]]
    """The checksums that each file, or each folder's listing, had when it was read."""
    recent: list[str]
    """The files that had just been written when they were first read, as by a subprocess."""
    written: list[str]
    libraries: list[str]
    """The top-level names of installed modules."""


class Load(NamedTuple):
    """One execution of a module of the user's, in this process."""

    checksum: str
    time: float
    is_edited: bool
    """Whether the source had changed since the execution before."""
    read: dict[str, str]
    """The files that it read or executed meanwhile, with their checksums."""


loads: dict[str, Load] = {}
"""The latest execution of each module, by the absolute path of its source."""
_logs: dict[tuple[str, str, str], AccessLog] = {}
_thread_logs: weakref.WeakKeyDictionary[Any, AccessLog] = weakref.WeakKeyDictionary()
_in_hook = threading.local()


class AccessLog:
    """The files and modules that all instances of one environment have used in this process."""

    def __init__(self, modules: set[str], libraries: set[str]) -> None:
        self.modules, self.libraries = modules, libraries
        self.read: dict[str, list[str]] = {}
        self.written: set[str] = set()
        self._recent: set[str] = set()
        self._read_in_build: dict[str, str] = {}
        self._is_building = False
        self._since = time.time()

    def call(self, function: Callable[[Any], T], argument: Any) -> T:
        return function(argument)

    def build(self, function: Callable[[Any], T], argument: Any) -> T:
        self._is_building = True
        try:
            return self.call(function, argument)
        finally:
            self._is_building = False

    def restart(self) -> None:
        """Forgets the files that have changed since an earlier run in this process read them."""
        self._since = time.time()
        self.read = {
            path: versions[-1:]
            for path, versions in self.read.items()
            if path not in self._recent and versions[-1] == entry_checksum(path)
        }
        self._recent = set()

    def outdated(self) -> list[str]:
        """The files that an earlier build read, and that have changed without being read again."""
        built = self._read_in_build.items()
        return [_relative(path) for path, old in built if entry_checksum(path) not in (old, "")]

    def report(self, sources: Iterable[str]) -> Accesses:
        """`sources` are the paths of the modules that the environment is known to import."""
        known = set(sources)
        read = {}
        for module in known | self.modules:
            if load := loads.get(module):
                read.update({path: [old] for path, old in load.read.items()})
                read[module] = [load.checksum]
        read.update(self.read)
        return Accesses(
            read={
                _relative(path): list(versions)
                for path, versions in read.items()
                if path not in known and path not in self.written
            },
            recent=sorted(map(_relative, set(self._recent))),
            written=sorted(map(_relative, set(self.written))),
            libraries=sorted(set(self.libraries)),
        )

    def note_read(self, path: str) -> None:
        if path in self.written or (path not in self.read and len(self.read) >= MOST_FILES):
            return
        if not (found := entry_checksum(path)):
            return
        if path not in self.read and self._since <= Path(path).stat().st_mtime <= time.time():
            self._recent.add(path)
        versions = self.read.get(path, [])
        if found not in versions[-1:]:
            self.read[path] = [*versions[: _MOST_VERSIONS - 1], found]
        if self._is_building and path not in self._recent:
            self._read_in_build[path] = found

    def note_write(self, path: str) -> None:
        if len(self.written) < MOST_FILES or path in self.read:
            self.written.add(path)
        self._read_in_build.pop(path, None)


def log_of(name: str, arguments: object = None) -> AccessLog:
    """An environment's log. Logs for different arguments share modules, which load only once."""
    _install()
    if (key := (str(Path.cwd()), name, repr(arguments))) not in _logs:
        shared = None if arguments is None else log_of(name)
        _logs[key] = AccessLog(*((shared.modules, shared.libraries) if shared else (set(), set())))
    return _logs[key]


def restart_logs() -> None:
    for (folder, *_), log in list(_logs.items()):
        if folder == str(Path.cwd()):
            log.restart()


def merged(reports: Iterable[Accesses]) -> Accesses:
    reports = list(reports)
    read: dict[str, list[str]] = {}
    for report in reports:
        for path, versions in report["read"].items():
            read[path] = list(dict.fromkeys([*read.get(path, []), *versions]))
    return Accesses(
        read=read,
        recent=sorted({path for report in reports for path in report["recent"]}),
        written=sorted({path for report in reports for path in report["written"]}),
        libraries=sorted({name for report in reports for name in report["libraries"]}),
    )


def _relative(path: str) -> str:
    root = f"{Path.cwd()}/"
    return path[len(root) :] if path.startswith(root) else path


def library_of(path: str) -> str | None:
    """The top-level module that an installed file belongs to."""
    parts = path.split("/")
    below = [parts[i + 1] for i, part in enumerate(parts[:-1]) if part in _SITE_FOLDERS]
    name = below[-1].partition(".")[0] if below else ""
    return name if name.isidentifier() and name not in ("rollyard", "__pycache__") else None


@functools.cache
def _install() -> None:
    """Not every Python raises an event for a new thread, so `Thread.start` is wrapped."""
    sys.addaudithook(_hook)
    start = threading.Thread.start

    @functools.wraps(start)
    def start_in_log(thread: threading.Thread) -> None:
        if log := _origin(sys._getframe())[0]:
            _thread_logs[thread] = log
        start(thread)

    threading.Thread.start = start_in_log  # type: ignore[method-assign,assignment]


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this for every audit event of the process, so most must return at once."""
    if event in _HANDLERS and not getattr(_in_hook, "active", False):
        _in_hook.active = True
        try:
            with contextlib.suppress(OSError, ValueError):  # the call itself will report it
                _HANDLERS[event](sys._getframe().f_back, *arguments)
        finally:
            _in_hook.active = False


def _origin(frame: FrameType | None) -> tuple[AccessLog | None, str | None]:
    """The log that an event belongs to, and the user's module that is being imported.

    Reading `f_code` is itself an audit event, so it is avoided for events that belong to no log.
    """
    log, inner = _thread_logs.get(threading.current_thread()), []
    while frame:
        name = frame.f_globals.get("__name__")
        if name == __name__ and frame.f_code is AccessLog.call.__code__:
            log = frame.f_locals["self"]
            break
        if name in ("logging", "linecache", "importlib.metadata"):
            return None, None
        inner.append(frame)
        frame = frame.f_back
    if not (log and frame):
        return log, None
    modules = (code.co_filename for f in inner if (code := f.f_code).co_name == "<module>")
    return log, next((path for path in modules if path in loads), None)


def _note(frame: FrameType | None, given: Any, writes: bool = False, suffix: str = "") -> None:
    if not isinstance(given, (str, bytes, os.PathLike)):
        return
    log, importing = _origin(frame)
    if not log:
        return
    path = os.path.abspath(os.fsdecode(given))  # noqa: PTH100 (keeps links)
    if library := library_of(path):
        log.libraries.add(library)
    elif not _is_the_users(path):
        return
    elif writes:
        log.note_write(path)
        if importing:
            loads[importing].read.pop(path, None)
    elif importing is None:
        log.note_read(path + suffix)
    elif path not in log.written and (found := entry_checksum(path + suffix)):
        loads[importing].read[path + suffix] = found


def _on_open(frame: FrameType | None, path: Any, _mode: Any, flags: int) -> None:
    if not _is_importer(frame):
        _note(frame, path, writes=bool(flags & _WRITING))


def _on_listing(frame: FrameType | None, path: Any) -> None:
    if isinstance(path, (str, os.PathLike)) and not _is_importer(frame):
        folder = Path(path).absolute()
        if not Path.cwd().is_relative_to(folder) and str(folder) not in sys.path:
            _note(frame, path, suffix="/")


def _on_exec(frame: FrameType | None, code: Any) -> None:
    path = getattr(code, "co_filename", "<")
    if path.startswith("<") or code.co_name != "<module>":
        return
    path = os.path.abspath(path)  # noqa: PTH100
    if library := library_of(path):
        if not _is_imported_by(library, frame) and (log := _origin(frame)[0]):
            log.libraries.add(library)
    elif _is_the_users(path) and (found := checksum(Path(path))):
        log, importing = _origin(frame)
        is_edited = path in loads and loads[path].checksum != found
        loads[path] = Load(found, time.monotonic(), is_edited, {})
        if log:
            log.modules.add(path)
        if log and importing:
            loads[importing].read[path] = found


def _is_imported_by(library: str, frame: FrameType | None) -> bool:
    """Whether the import comes from a module of the library that is loading, and so is noted."""
    while frame and str(frame.f_globals.get("__name__")).startswith("importlib."):
        frame = frame.f_back
    if frame is None or str(frame.f_globals.get("__name__")).partition(".")[0] != library:
        return False
    return frame.f_code.co_name == "<module>"


def _is_importer(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename.startswith("<frozen importlib")


def _is_the_users(path: str) -> bool:
    """False for files of the system, Python or Rollyard, for caches and for programs' settings."""
    return _is_the_users_in(path, str(Path.cwd()))


@functools.lru_cache(maxsize=4096)
def _is_the_users_in(path: str, root: str) -> bool:
    own = Path(path).relative_to(os.path.commonpath([path, root])).parts
    if any(part.strip("._").lower() in ("cache", "caches", "pycache") for part in own):
        return False
    if _CACHE_FILE.search(path) or any(part in _SITE_FOLDERS for part in own):
        return False
    if path.startswith(sysconfig.get_path("stdlib")) or os.path.realpath(path).startswith(_OWN):
        return False
    if root != "/" and path.startswith(f"{root}/"):
        return ".git" not in own
    return not path.startswith((*_SYSTEM, os.path.expanduser("~/.")))  # noqa: PTH111


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "os.remove": lambda frame, path, *_: _note(frame, path, writes=True),
    "os.rename": lambda frame, _source, target, *_: _note(frame, target, writes=True),
    "sqlite3.connect": _note,
    "ctypes.dlopen": _note,
    "import": lambda frame, _name, extension, *_: _note(frame, extension),
    "exec": _on_exec,
}
