"""The entry point of the `backbeat` command. It imports little, so that a green pool can patch first."""

import sys

from backbeat import native, patching
from backbeat.exceptions import ImproperlyConfigured


def main() -> None:
    if (library := patching.library_named_in(sys.argv[1:])) and not native.green_library():
        try:
            patching.patch(library)
        except ImproperlyConfigured as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
    from backbeat.cli.main import run

    run(sys.argv[1:])


if __name__ == "__main__":
    main()
