"""Local jobs beside APScheduler: lateness, CPU and memory.

    python benchmarks/local_jobs.py [--jobs 10 1000 10000] [--seconds 4] [--rounds 3]

Each contender runs the same empty fixed-rate jobs in a fresh process, with its default pool. Their slots are
spread evenly over the period. The contenders take turns, and each figure is the median of the rounds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from array import array
from functools import partial

#: Runs a second, over all jobs, stay at or below this; the period is stretched to fit.
MOST_RUNS_A_SECOND = 2500
SHORTEST_PERIOD = 0.1


def start_backbeat(jobs, period, due):
    from backbeat.local import TaskScheduler

    scheduler = TaskScheduler()
    for function, first in jobs:
        task = scheduler.schedule_at_fixed_rate(function, period, max(first - time.time(), 0))
        due.append(task.next_run.timestamp())
    return scheduler.shutdown


def start_apscheduler(jobs, period, due):
    from datetime import UTC, datetime

    from apscheduler.schedulers.background import BackgroundScheduler

    # By default it drops a run that is a second late, which would hide its lateness.
    scheduler = BackgroundScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
    for function, first in jobs:
        scheduler.add_job(function, "interval", seconds=period, start_date=datetime.fromtimestamp(first, UTC))
        due.append(first)
    scheduler.start()
    return scheduler.shutdown


CONTENDERS = {"Backbeat": start_backbeat, "APScheduler": start_apscheduler}


def period_for(count):
    return max(SHORTEST_PERIOD, count / MOST_RUNS_A_SECOND)


def measure(contender, count, seconds):
    """Run in a process of its own. Lateness is from the oldest slot that a run serves to its first line."""
    period = period_for(count)
    CONTENDERS[contender]([], period, [])()  # Import it before the clock starts.
    begin = time.time() + 1 + count * 0.0005  # Time enough to add the jobs.
    due, lateness = array("d"), array("d")  # Each job's next slot, as its scheduler first stated it.

    def job(number):
        late = time.time() - due[number]
        lateness.append(late)
        due[number] += (max(late, 0) // period + 1) * period

    jobs = ((partial(job, number), begin + period * number / count) for number in range(count))
    shutdown = CONTENDERS[contender](jobs, period, due)
    if time.time() > begin:
        sys.exit(f"{contender} was still adding jobs at the first slot: the machine is too busy to measure on.")
    time.sleep(begin - time.time())
    cpu_before = time.process_time()
    time.sleep(seconds)
    cpu, runs, memory = time.process_time() - cpu_before, len(lateness), resident_megabytes()
    shutdown()
    ordered = sorted(lateness[:runs])
    return {
        "p50 late, ms": ordered[runs // 2] * 1000,
        "p99 late, ms": ordered[runs * 99 // 100] * 1000,
        "CPU, % of a core": cpu / seconds * 100,
        "memory, MB": memory,
        "slots run, %": min(runs / (count * seconds / period), 1) * 100,
    }


def resident_megabytes():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure_apart(contender, count, seconds, bytecode):
    # Compiling a module takes memory, so both load theirs as bytecode, as an installed package does.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    options = ["--only", contender, "--jobs", str(count), "--seconds", str(seconds)]
    done = subprocess.run([sys.executable, __file__, *options], env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def compare(counts, seconds, rounds, bytecode):
    from statistics import median

    for contender in CONTENDERS:
        measure_apart(contender, 1, 0.5, bytecode)
    for count in counts:
        results = {contender: [] for contender in CONTENDERS}
        for turn in range(rounds):
            for contender in sorted(CONTENDERS, reverse=turn % 2 == 1):
                results[contender].append(measure_apart(contender, count, seconds, bytecode))
        columns = list(results["Backbeat"][0])
        if count == counts[0]:
            print(f"| jobs | period, s | | {' | '.join(columns)} |\n{'|---' * (len(columns) + 3)}|")
        for contender, rows in results.items():
            cells = [f"{median(row[column] for row in rows):.2f}" for column in columns]
            print(f"| {count:,} | {period_for(count):g} | {contender} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10, 1000, 10_000])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender here, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.jobs[0], options.seconds)))
    else:
        from tempfile import TemporaryDirectory

        with TemporaryDirectory() as folder:
            compare(options.jobs, options.seconds, options.rounds, folder)
