"""One worker's memory and open files over a long run: `python -m benchmarks.soak`."""

import sys

import click

from benchmarks import report
from benchmarks.stage import BROKERS, Brokers, Stage, TrialFailed, family, heap_megabytes

CHECKPOINTS = 10
ALLOWED_GROWTH = 1.1
#: On RabbitMQ, a worker opens one more connection the first time that it hands a task back.
OPENED_ON_DEMAND = 1


def soak(server, tasks):
    """Yields (tasks run, megabytes, open files) after each tenth of the tasks."""
    with Stage("backbeat", server, "noop", tasks) as stage:
        worker = stage.start_worker()
        stage.start("producer", "in_groups")
        for checkpoint in range(1, CHECKPOINTS + 1):
            goal = tasks * checkpoint // CHECKPOINTS
            stage.ledger.release(range(goal))
            stage.wait_for_tasks(worker, goal)
            processes = family(worker)
            yield goal, heap_megabytes(processes), sum(process.num_fds() for process in processes)


@click.command()
@click.option("--broker", "brokers", type=click.Choice(BROKERS), multiple=True, help="[default: all three]")
@click.option("--tasks", type=click.IntRange(CHECKPOINTS), default=1_000_000, show_default=True)
def main(brokers, tasks):
    """Fails if, after the first tenth of the tasks, memory grows by a tenth or files pile up."""
    lines, flat = [], True
    with Brokers() as servers:
        for broker in brokers or BROKERS:
            readings = []
            try:
                for done, megabytes, files in soak(servers.server(broker), tasks):
                    click.echo(f"{broker}: {done:,} tasks, {megabytes:.1f} MB, {files} files", err=True)
                    readings.append((done, megabytes, files))
            except TrialFailed as error:
                sys.exit(f"{broker}: {error}")
            first, last = readings[0], readings[-1]
            flat = flat and last[1] < first[1] * ALLOWED_GROWTH and last[2] <= first[2] + OPENED_ON_DEMAND
            lines += [[broker, f"{done:,}", f"{size:.1f}", str(files)] for done, size, files in (first, last)]
    click.echo(f"\n{report.table(['broker', 'tasks', 'memory (MB)', 'open files'], lines)}")
    sys.exit(0 if flat else "\nThe worker grew.")


if __name__ == "__main__":
    main()
