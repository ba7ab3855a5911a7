"""Settings files."""

from pathlib import Path
from typing import Any

import yaml

from truestep.core.errors import InputError, first_line


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice, where PyYAML lets the second win without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{name}" is given twice; remove one', problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_mapping(path: str | Path) -> dict[str, Any]:
    try:
        content = yaml.load(Path(path).read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML in UTF-8: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of the form `setting: value`.")
    return content
