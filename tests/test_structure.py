"""What keeps a task in one place."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import plain

import truestep
from truestep.tasks.table import CORPUS_TASKS, TASKS

SOURCE = Path(truestep.__file__).parent


def names_a_task(path):
    homes = set((TASKS | CORPUS_TASKS).values())
    names = {*TASKS, *CORPUS_TASKS} - {"tokens", "reward"}  # Those are also a log line's keys, and one is a setting.
    tree = ast.parse(path.read_text(encoding="utf-8"))
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    # Such as a config's `causal`, or the name of an extra.
    attributes = {call.args[1] for call in calls if ast.unparse(call.func) in ("getattr", "require")}
    return any(
        (isinstance(node, ast.Constant) and node.value in names and node not in attributes)
        or (isinstance(node, ast.ImportFrom) and node.module in homes)
        for node in ast.walk(tree)
    )


def test_at_most_three_files_outside_tasks_name_one():
    files = [path for path in SOURCE.rglob("*.py") if not path.is_relative_to(SOURCE / "tasks")]
    naming = sorted(path.relative_to(SOURCE).as_posix() for path in files if names_a_task(path))
    naming.remove("models/transforms.py")  # Its "embedding" is a weight's role.
    assert naming == ["data/corpus/settings.py", "data/glue.py", "runs/migrate.py"]


def test_inspect_imports_neither_torch_nor_transformers(tmp_path):
    # Classification is the last task to be asked, so every other has been imported by then.
    command = ["-X", "importtime", "-m", "truestep", "inspect", plain.write_csv(tmp_path / "rows.csv", plain.rows())]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "truestep.tasks.task" in imported
    assert not imported & {"torch", "transformers"}


def test_only_one_module_knows_of_releases_and_only_the_command_redirects_messages():
    def having(pattern):
        return sorted(path.name for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text("utf-8")))

    assert having(r"(?i)(first|second|earlier|older) release|manifest.*revision") == ["migrate.py"]
    assert having("redirect_stderr") == ["main.py"]
