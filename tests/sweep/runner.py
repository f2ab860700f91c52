"""Run the sweep, with one JSON line for each case: `python -m tests.sweep.runner --help`."""

import argparse
import itertools
import json
import signal
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import jax

import jaxdip
from tests.sweep.checks import CaseChecker, Outcome
from tests.sweep.grammar import iter_cases

SEED = 1
CASE_COUNT = 170
MIN_CHECKED_COUNT = 150
CHECK_TIMEOUT_SECONDS = 300  # of CPU time
CASES_PER_CACHE_CLEAR = 20  # compiled programs would otherwise exhaust the process's memory maps


@contextmanager
def limit_cpu_time(seconds):
    """Raise TimeoutError after `seconds`. A divergent integral would never reach its precision."""

    def raise_timeout(*_):
        raise TimeoutError(f"no result after {seconds} s of CPU time")

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


def run_case(case):
    """Return the record of one case, whose status is "pass", "fail", "inconclusive" or "refused".

    A case passes if no check fails, and its comparisons with the reference and with its slices are both conclusive.
    """
    start, checker, outcomes = time.process_time(), CaseChecker(case), []
    if refusal := checker.find_refusal(case.cuts):
        return {"status": "refused", **asdict(case), "refusal": refusal, "outcomes": [], "cpu_seconds": 0}
    for check in checker.checks:
        try:
            with limit_cpu_time(CHECK_TIMEOUT_SECONDS):
                outcomes.extend(check())
        except (TimeoutError, jaxdip.JaxdipError) as error:
            outcomes.append(Outcome(check.__name__, "fail", repr(error)))
            break
    passed = {outcome.check for outcome in outcomes if outcome.status == "pass"}
    status = "pass" if {"sampler", "slices"} <= passed else "inconclusive"
    if any(outcome.status == "fail" for outcome in outcomes):
        status = "fail"
    return {
        "status": status,
        **asdict(case),
        "outcomes": outcomes,
        "cpu_seconds": round(time.process_time() - start),
    }


def iter_records(indices, seed=SEED):
    cases = list(itertools.islice(iter_cases(seed), max(indices, default=-1) + 1))
    for count, index in enumerate(indices, 1):
        yield {"index": index, **run_case(cases[index])}
        if count % CASES_PER_CACHE_CLEAR == 0:
            jax.clear_caches()


def format_summary(records):
    """Return the counts by status and by check, and a line for each case that did not pass."""
    lines = [
        f"{each['index']} {each['status']}: {each['process']}, energy {each['energy']}, {each['cuts']}: "
        f"{each.get('refusal') or [outcome for outcome in each['outcomes'] if outcome[1] != 'pass']}"
        for each in records
        if each["status"] != "pass"
    ]
    counts = Counter((check, status) for each in records for check, status, _ in each["outcomes"])
    lines += [f"{check} {status}: {count}" for (check, status), count in sorted(counts.items())]
    statuses = dict(Counter(each["status"] for each in records))
    return "\n".join([*lines, f"{statuses} in {sum(each['cpu_seconds'] for each in records)} s of CPU time"])


def main():
    parser = argparse.ArgumentParser(description="Check jaxdip on random processes and cuts.")
    parser.add_argument("log", type=Path, help="JSON Lines file; cases that it already holds are skipped")
    parser.add_argument(
        "indices", type=int, nargs="*", help=f"cases to run; by default the first {CASE_COUNT}"
    )
    parser.add_argument(
        "--seed", type=int, default=SEED, help="seed of the grammar; use one log for each seed"
    )
    parser.add_argument("--summary", action="store_true", help="summarise the log and run nothing")
    arguments = parser.parse_args()
    with arguments.log.open("a+") as log:
        log.seek(0)
        records = [json.loads(line) for line in log]
        finished = {record["index"] for record in records}
        requested = [] if arguments.summary else arguments.indices or range(CASE_COUNT)
        for record in iter_records([index for index in requested if index not in finished], arguments.seed):
            records.append(record)
            print(json.dumps(record, ensure_ascii=False), file=log, flush=True)
    print(format_summary(records))
    return any(record["status"] == "fail" for record in records)


if __name__ == "__main__":
    raise SystemExit(main())
