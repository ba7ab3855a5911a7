"""What each process after the first runs under `--processes N`."""

import os
import pickle
from pathlib import Path

from truestep.core.settings import OWNS_PROCESS
from truestep.jobs.launch import launch
from truestep.parallel.launchers import FOLDER_VARIABLE
from truestep.parallel.workers import end_with_parent, report_uncaught_errors

if __name__ == "__main__":
    OWNS_PROCESS.set(True)
    end_with_parent()
    report_uncaught_errors()
    launch(pickle.loads(Path(os.environ[FOLDER_VARIABLE], "job").read_bytes()))
