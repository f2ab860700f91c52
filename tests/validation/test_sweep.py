"""The full sweep over random processes and cuts. `python -m tests.sweep.runner LOG` runs it resumably."""

from tests.sweep.runner import CASE_COUNT, MIN_CHECKED_COUNT, format_summary, iter_records


def test_random_processes_pass_every_check():
    records = list(iter_records(range(CASE_COUNT)))
    statuses, summary = [record["status"] for record in records], format_summary(records)
    print(summary)
    assert "fail" not in statuses, summary
    assert statuses.count("pass") >= MIN_CHECKED_COUNT, summary
