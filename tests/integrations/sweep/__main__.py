"""Compares every transformers architecture on dualpath with eager attention, on the CPU."""

import argparse
import collections
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configurations name a backbone on the hub.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import transformers

from dualpath.integrations.transformers import register
from tests.integrations.sweep.check import FAULTS, check, classes


def main():
    parser = argparse.ArgumentParser("python -m tests.integrations.sweep", description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types to run, or run again; default: all")
    parser.add_argument("--log", type=Path, help="a file of JSON lines to append to and resume")
    parser.add_argument("--again", action="append", default=[], help="rerun this logged verdict")
    parser.add_argument("--jobs", type=int, default=1, help="processes; default: 1")
    options = parser.parse_args()
    if unknown := set(options.kinds) - classes().keys():
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    register()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    records = {x["kind"]: x for x in map(json.loads, lines)}
    wanted = options.kinds or [
        x for x in classes() if x not in records or records[x]["verdict"] in options.again
    ]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for record in pool.map(check, wanted):
            records[record["kind"]] = record
            print(
                f"{record['kind']}: {record['verdict']}", *details(record), sep="\n    ", flush=True
            )
            if options.log:
                with options.log.open("a") as log:
                    log.write(json.dumps(record) + "\n")
    shown = [records[x] for x in options.kinds or records]
    summarize(shown)
    sys.exit(any(x["verdict"] in FAULTS for x in shown))


def details(record):
    tests = record.get("tests", {}).items()
    lines = [f"{name} {outcome}" for name, outcome in tests if not outcome.startswith("matches")]
    return [*filter(None, [record.get("cause")]), *lines, *record.get("fallbacks", ())]


def summarize(records):
    print(f"\ntransformers {transformers.__version__}, {len(records)} model types")
    kinds, tests = collections.defaultdict(list), collections.defaultdict(collections.Counter)
    for record in records:
        kinds[record["verdict"]].append(record["kind"])
        for name, outcome in record.get("tests", {}).items():
            tests[name][outcome.partition(":")[0]] += 1
    for verdict, names in sorted(kinds.items()):
        print(f"\n{len(names)} {verdict}: {' '.join(names)}")
    print()
    for name, outcomes in tests.items():
        print(f"{name}: {', '.join(f'{n} {x}' for x, n in outcomes.most_common())}")


main()
