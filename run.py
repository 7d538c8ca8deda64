"""`python run.py [overrides]` is `grpo-frontier run [overrides]`. Try `python run.py --help`."""

import sys

from grpo_frontier.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
