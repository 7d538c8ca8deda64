"""Apart from the rest, because a process that a reward spawns skips a package's `__main__`."""

import sys

from grpo_frontier.worker.preview import main

sys.exit(main(sys.argv[1:]))
