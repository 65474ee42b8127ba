"""`python -m benchmarks [SUITE ...]`: measures, then rewrites the figures in the docs."""

import argparse
import json
import tempfile
from pathlib import Path

from tests.support import loopback, minio

RESULTS = Path(__file__).with_name("results.json")


def main():
    from benchmarks import faults, on_ray, one_process, publishing, scale_model, sharded
    from benchmarks.stage import Stage

    others = {"sharded": sharded.run, "ray": on_ray.run, "faults": faults.run}
    known = [*one_process.SUITES, *others, "model"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(known)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(known):
        parser.error(f"unknown suites: {', '.join(unknown)}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        for suite in arguments.suites or known:
            if suite.startswith("minio") and not minio.is_installed():
                print(f"{suite}: not run, because minio is not on PATH")
            elif suite == "model":
                results[suite] = list(scale_model.rows())
            elif suite in others:
                results[suite] = others[suite](stage, arguments.repeats)
            else:
                results[suite] = one_process.run(stage, suite, arguments.repeats)
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    publishing.publish(results)


if __name__ == "__main__":
    loopback.apply()
    main()
