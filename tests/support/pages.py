"""The examples on a page of the manual. As a script, runs one page's in the current folder."""

import importlib
import re
import sys
import textwrap
import types
from pathlib import Path

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w/]+\.py)\s*\n")


def blocks(text, language="python"):
    """Each fenced block in that language, as (the number of lines before it, its source)."""
    return [
        (text.count("\n", 0, match.start(2)), textwrap.dedent(match[2]))
        for match in FENCE.finditer(text)
        if match[1] == language
    ]


def run_examples(page):
    """Run the blocks in one namespace. One that starts `# name.py` is saved, and its names are imported."""
    sys.path[0] = str(Path.cwd())
    example = sys.modules["example"] = types.ModuleType("example")
    example.__file__ = str(Path("example.py").resolve())
    for lines_before, source in blocks(page.read_text()):
        if named := FILE_NAME.match(source):
            module = _save_and_import(Path(named[1]), source)
            vars(example).update({key: value for key, value in vars(module).items() if key[0] != "_"})
        else:
            exec(compile("\n" * lines_before + source, page, "exec"), vars(example))


def _save_and_import(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
    sys.modules.pop(name, None)
    importlib.invalidate_caches()
    return importlib.import_module(name)


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # A page may save two versions of one file within a second.
    run_examples(Path(sys.argv[1]))
