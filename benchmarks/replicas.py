"""Two one-thread replicas against one."""

import argparse
from statistics import median

from benchmarks.http_serving import seconds_of_run

LOAD = "--weights q8 --threads 1 --max-batch 20 --temperature 0 --output-len 64"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to Treadle.")
    parser.add_argument("--repeats", type=int, default=2)
    arguments, flags = parser.parse_known_args()
    gains = []
    for _ in range(arguments.repeats):
        one, two = (seconds_of_run([*LOAD.split(), *flags, "--replicas", count]) for count in "12")
        gains.append(one / two)
        print(f"one replica {one:.2f} s, two {two:.2f} s", flush=True)
    print(f"two replicas run at {median(gains):.2f}x one")


if __name__ == "__main__":
    main()
