"""Starts the subcommand that the first word names, or else trains."""

import sys

from cba_lightning.cli.subcommands import SUBCOMMANDS, module_of


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in SUBCOMMANDS:
        module_of(sys.argv[1]).main(sys.argv[2:])
    else:
        from cba_lightning.cli import main as training  # The subcommands need not wait for Hydra.

        training.main()


if __name__ == "__main__":
    main()
