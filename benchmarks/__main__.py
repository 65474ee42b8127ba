"""`python -m benchmarks [SECTION ...]`: measures, and rewrites those sections of the results."""

import argparse
import contextlib
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.support import loopback


def _arguments(known):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(known)}; by default, all")
    add("--repeats", type=int, help="trials of each contender; by default, the section's own")
    add("--baseline", type=Path, metavar="DIR", help="another checkout of shardload to compare")
    add("--only", default="", metavar="REGEX", help="these contenders alone; publishes nothing")
    add("--tune", action="store_true", help="try each peer's settings, and keep the fastest")
    add("--folder", type=Path, metavar="DIR", help="keep the checkpoints here for later runs")
    add("--no-publish", action="store_true", help="print the results, and change no file")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(known):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    if arguments.baseline and not (arguments.baseline / "shardload").is_dir():
        parser.error(f"{arguments.baseline} is not a checkout of shardload")
    return arguments


def main():
    from benchmarks import nginx, publishing, sections
    from benchmarks.stage import Stage
    from tests.support import minio

    known, summary, failed = sections.find(), [], []
    arguments, servers = _arguments(known), {"nginx": nginx, "minio": minio}
    with contextlib.ExitStack() as stack:
        folder = arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in arguments.sections or known:
            section, began = known[name], time.monotonic()
            if missing := [need for need in section.needs if not servers[need].is_installed()]:
                summary.append(f"{name}: not run, for want of {' and '.join(missing)}")
                continue
            try:
                with Stage(folder, arguments.baseline, arguments.only, arguments.tune) as stage:
                    result = section.run(stage, arguments.repeats or section.repeats)
            except Exception:  # the other sections are still worth their time
                traceback.print_exc()
                failed.append(name)
                continue
            print(f"\n{publishing.section_text(section, result)}\n", flush=True)
            summary.append(f"{name}: {time.monotonic() - began:.0f} s")
            summary += publishing.against_peers(section, result)
            summary += publishing.against_baseline(stage.trials)
            if not (arguments.no_publish or arguments.only):
                publishing.publish(known, name, result)
    print(*summary, sep="\n")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    loopback.apply()
    main()
