"""Time `jido inspect` on 100, 1,000 and 10,000 gpu-burn logs in one file, as pasted and by pdsh."""

import time
from pathlib import Path

from jido.hardware.inspect import inspect_hosts

LOG = (Path(__file__).parents[1] / "tests/data/pasted/gpu-burn-faulty.txt").read_text()


def main() -> None:
    inspect_hosts(LOG)
    for name, prefix in (("one after another", ""), ("by pdsh", "gpu{}: ")):
        earlier_s = None
        for count in (100, 1000, 10_000):
            lines = (prefix.format(n) + line for n in range(count) for line in LOG.splitlines())
            text, began_s = "\n".join(lines), time.process_time()
            inspect_hosts(text)
            took_s = time.process_time() - began_s
            growth = f", {took_s / earlier_s:.1f} times as long (target: 12)" if earlier_s else ""
            print(f"{count:,} logs {name}: {took_s:.2f} s{growth}", flush=True)
            earlier_s = took_s


if __name__ == "__main__":
    main()
