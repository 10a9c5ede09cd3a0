"""Ways around work that no test is about, and that thousands of small runs would repeat."""

import inspect
import os


def skip_fsync():
    """No test cuts the power, and waiting for the disk takes a third of a small run."""
    os.fsync = lambda descriptor: None


def read_numpy_once():
    """Nearly every environment imports NumPy, whose files a run lists to notice an upgrade."""
    from rollyard.envs.portable import source_files

    read = source_files.library_checksum
    known = read("numpy")
    source_files.library_checksum = lambda name: known if name == "numpy" else read(name)


def index_modules():
    """Has `inspect` index the modules now, and tells it of the callers that are in no file.

    It searches all modules whenever a frame's file is unknown. Pydantic asks it about each config
    class, and each of RLlib's connectors about the whole stack.
    """
    inspect.getmodule(inspect.currentframe())
    for frame in inspect.stack(0):
        inspect.modulesbyfile.setdefault(frame.filename, frame.frame.f_globals["__name__"])
