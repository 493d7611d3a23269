"""Finding an app's TOML file, and turning its tables into settings and jobs."""

import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from backbeat.conf.celery_names import has_no_effect, modern
from backbeat.exceptions import BackbeatWarning, ImproperlyConfigured

#: Names the file to read, in place of looking for one; or, as Celery's `--config` does, a module of settings.
VARIABLE = "BACKBEAT_CONFIG"

_LARGEST = 32 * 1024 * 1024
_OUR_TABLE = re.compile(rb"""^[^#\n]*\btool["' ]*\.["' ]*backbeat\b""", re.MULTILINE | re.IGNORECASE)
_FORMAT_SETTINGS = ("serializer", "accept_content", "compression")
_FORMATS = ("json", "pickle", "yaml", "msgpack", "gzip", "zlib", "bzip2", "lzma", "zstd", "brotli")
_NUMERIC_OPTIONS = ("priority", "timeout", "retries", "interval", "interval_start", "interval_step", "interval_max")
_SQLITE = re.compile(r"\s*sqlite:///(?![/~]|:memory:|$)", re.IGNORECASE)


class FileJob(dict[str, Any]):
    """An entry of `beat_schedule` that knows its file, so that a complaint about it can say where it is."""

    origin = ""


def module_in(name: str) -> str | None:
    """The module that a value of `--config` names, if it does not name a TOML file."""
    if name.endswith(".py"):
        name = os.path.normpath(name).removesuffix(".py").replace(os.sep, ".")
    elif name.lower().endswith(".toml") or os.path.isfile(name):
        return None
    return name if all(part.isidentifier() for part in re.split("[.:]", name)) else None


def find(home: str | None) -> str | None:
    """The first file in the working folder, or from the app's folder `home` up to the top of its project."""
    if (named := os.environ.get(VARIABLE)) and not module_in(named):
        return os.path.abspath(os.path.expanduser(named))
    for folder in _folders(home):
        own, shared = os.path.join(folder, "backbeat.toml"), os.path.join(folder, "pyproject.toml")
        has_table = os.path.isfile(shared) and os.access(shared, os.R_OK) and _OUR_TABLE.search(_content(shared))
        if os.path.isfile(own):
            if has_table:
                warnings.warn(f"[tool.backbeat] in {shared} has no effect beside backbeat.toml.", BackbeatWarning, 2)
            return own
        if has_table:
            return shared
    return None


def _folders(home: str | None) -> Iterator[str]:
    with suppress(FileNotFoundError):  # A deploy may have deleted the release that this process began in.
        yield os.getcwd()
    while home:
        yield home
        inside = os.path.exists(os.path.join(home, "__init__.py")) or os.path.basename(home) == "src"
        home = os.path.dirname(home) if inside and os.path.dirname(home) != home else None


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot read the configuration {path}: {error.strerror}.") from None
    if len(data) > _LARGEST:
        raise ImproperlyConfigured(f"{path} is larger than {_LARGEST >> 20} MiB. Add many jobs with app.schedule.add.")
    return data


def read(path: str, declared: Collection[str]) -> dict[str, Any]:
    """The file's values by setting. Whether each suits its setting is for the caller to check."""
    from backbeat.conf import toml

    document = toml.parse(_content(path), path)
    tools = document.get("tool")
    if isinstance(tools, dict) and (ours := _by_name(tools, path).get("backbeat")) is not None:
        document = ours
    elif os.path.basename(path) == "pyproject.toml":
        raise ImproperlyConfigured(f"{path} has no [tool.backbeat] table.")
    elif document.keys() == {"backbeat"}:
        document = document["backbeat"]
    if not isinstance(document, dict):
        raise ImproperlyConfigured(f"{path}: backbeat must be a table of settings.")
    values: dict[str, Any] = {}
    for name, value in _settings(document, path, declared):
        if name in values:
            raise ImproperlyConfigured(f"{path} gives {name} twice, in two spellings. Keep one.")
        values[name] = _jobs(value, path, declared) if name == "beat_schedule" else _tidy(name, value, path)
    return values


def _settings(document: Mapping[str, Any], path: str, declared: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A table such as [worker] holds the settings that begin with its name."""
    for key, value in _by_name(document, path).items():
        name = key if key in declared else modern(key)
        is_section = isinstance(value, dict) and name not in declared and not has_no_effect(name)
        if is_section and any(each.startswith(f"{name}_") for each in declared):
            for inner, each in _by_name(value, path).items():
                yield inner if inner in declared and f"{name}_{inner}" not in declared else f"{name}_{inner}", each
        else:
            yield name, value


def _by_name(table: Mapping[str, Any], path: str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.strip().lower().replace("-", "_")) in named:
            raise ImproperlyConfigured(f"{path} gives {name} twice, in two spellings. Keep one.")
        named[name] = value
    return named


def _jobs(tables: Any, path: str, declared: Collection[str]) -> dict[str, FileJob]:
    from unicodedata import normalize

    if not isinstance(tables, dict):
        raise ImproperlyConfigured(f"{path}, beat_schedule: write each job as a table, [beat_schedule.NAME].")
    jobs: dict[str, FileJob] = {}
    for written, table in tables.items():
        name = normalize("NFC", written.strip())
        if name in jobs:
            raise ImproperlyConfigured(f"{path} has two jobs named {name!r}. Rename one.")
        job = jobs[name] = FileJob(_by_name(table, path) if isinstance(table, dict) else {})
        if fault := _misplaced(name, table, declared):
            raise ImproperlyConfigured(f"{path}, beat_schedule.{name}: {fault}.")
        job.origin = path
        if "options" in job:
            job["options"] = _tidy("options", job["options"], path)
    return jobs


def _misplaced(name: str, table: Any, declared: Collection[str]) -> str | None:
    """What is wrong with a job's place in the file. Beat checks its content."""
    if not isinstance(table, dict):
        return "a job is a table with a name, such as [beat_schedule.nightly]"
    for key, value in table.items():
        if key == "timezone":
            return "timezone is a setting, so move it above the first table; a job's own is written as zone"
        if key in declared:
            return f"{key} is a setting, but stands in this job's table. Move it above the first table"
        if isinstance(value, dict) and "task" not in table and key not in ("kwargs", "options") and "task" in value:
            return f'a name with a dot needs quotes, as in [beat_schedule."{name}.{key}"]'
    return None


def _tidy(name: str, value: Any, path: str) -> Any:
    """Even out what no setting's own kind does. A relative path starts at the file, so that all processes agree."""
    if isinstance(value, dict) and name.endswith(("options", "policy")):
        return {key: _tidy(key, each, path) for key, each in value.items()}
    if isinstance(value, list) and name.endswith(_FORMAT_SETTINGS):
        return [_tidy(name, each, path) for each in value]
    if not isinstance(value, str):
        return value
    word, folder = value.strip(), os.path.dirname(path)
    if name.endswith(_FORMAT_SETTINGS) and word.lower() in _FORMATS:
        return word.lower()
    if name.endswith(_NUMERIC_OPTIONS) and re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", word):
        return float(word) if "." in word else int(word)
    if name == "beat_schedule_filename" and word.lower() not in ("", "none", "null"):
        return os.path.join(folder, os.path.expanduser(word))
    if relative := _SQLITE.match(word):
        from urllib.parse import quote

        return f"sqlite:///{''.join(quote(c) if c in '%?;' else c for c in folder)}/{word[relative.end() :]}"
    return word if name == "queue" else value
