"""Measure cni-order against its baselines. Variants take turns within one run, so compare ratios only."""

import argparse
import platform
import tempfile
from contextlib import contextmanager
from pathlib import Path

from bench import crowded, examples, features, mending, probing, racing, ratios, scale, watching, workloads
from bench.measure import MeasuringLab
from tests.lab.host import sh
from tests.lab.namespaces import throwaway_host
from tests.lab.product import ROOT, install

PARTS = {
    "calls": ratios.calls,
    "features": features.run,
    "examples": examples.run,
    "crowded": crowded.run,
    "leaks": ratios.leaks,
    "burst": ratios.burst,
    "scale": scale.run,
    "mending": mending.run,
    "adopted": mending.adopted,
    "probing": probing.run,
    "racing": racing.run,
    "watching": watching.run,
    "workloads": workloads.run,
}


def main():
    """Install cni-order, and run the parts that the command line names."""
    parser = argparse.ArgumentParser("bench/run", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=40, help="for each variant of a call (default: 40)")
    parser.add_argument("--leaks", type=int, default=1000, help="(default: 1000)")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000, 10000], help="(default: 100 1000 10000)")
    parser.add_argument("--attachments", type=int, default=250, help="for mending, up to 500 (default: 250)")
    parser.add_argument("--dels", type=int, default=400, help="for racing (default: 400)")
    for flag, part, choices in (("--rows", "features", features.ROWS), ("--examples", "examples", examples.EXAMPLES)):
        text = f"for {part}, any of {', '.join(choices)} (default: all)"
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices), metavar="NAME", help=text)
    parser.add_argument("--usual", type=int, default=10, help="containers for examples, 2 to 25 (default: 10)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    # On a real disk, unlike the tests: every record is synced, and that must be paid for.
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as scratch:
        executable = install(Path(scratch))

        @contextmanager
        def new_lab():
            """Give the block a MeasuringLab on a throwaway host, with its state on a real disk."""
            with tempfile.TemporaryDirectory(dir=scratch) as state, throwaway_host():
                sh("mount", "--bind", state, "/var/lib/cni")
                yield MeasuringLab(executable)

        print(f"Python {platform.python_version()}, Linux {platform.release()}, {sh('iptables-nft --version').strip()}")
        for part in options.parts or PARTS:
            print()
            PARTS[part](new_lab, options)


main()
