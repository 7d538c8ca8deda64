import subprocess
import sys

# Every other block is freed, and larger ones follow, which fit in none of the holes.
HOLES = """
import sys, time
from grpo_frontier.worker.runtime import machine, trimmer
if sys.argv[1] == "trimmed":
    trimmer.keep_trimmed(lambda: "update")
blocks = [b"x" * 50_000 for _ in range(4000)]
del blocks[::2]
blocks += [b"x" * 100_000 for _ in range(1000)]
deadline = time.monotonic() + (30 if sys.argv[1] == "trimmed" else 0)
while machine.resident_mib() > 260 and time.monotonic() < deadline:
    time.sleep(0.01)
print(machine.resident_mib())
"""


def test_holes_in_the_heap_do_not_stay_resident():
    plain, trimmed = (
        float(subprocess.check_output([sys.executable, "-c", HOLES, way]))
        for way in ("plain", "trimmed")
    )
    assert trimmed <= 260 < plain
