"""Local jobs in a plain script. Try: PRICES_REFRESH=200ms python examples/local_script.py"""

import threading
from datetime import UTC, datetime, timedelta

from backbeat.local import TriggerContext, enable_scheduling, scheduled


class Prices:
    def __init__(self) -> None:
        self.version = 0
        self.warm = threading.Event()

    @scheduled(fixed_rate="${prices.refresh:1s}")
    def refresh(self) -> None:
        self.version += 1
        print(f"refreshed the prices, version {self.version}")
        if self.version == 3:
            self.warm.set()

    @scheduled(cron="${prices.report:0 0 9 * * MON-FRI}", zone="Europe/Berlin")
    def report(self) -> None:
        print(f"the prices are at version {self.version}")


class Backoff:
    """A trigger: each pause is twice the last, until the pauses grow too long."""

    def __init__(self) -> None:
        self.pause = timedelta(milliseconds=25)

    def next_execution(self, context: TriggerContext) -> datetime | None:
        self.pause *= 2
        if self.pause > timedelta(milliseconds=200):
            return None
        return (context.last_completed or datetime.now(UTC)) + self.pause


if __name__ == "__main__":
    prices = Prices()
    with enable_scheduling(prices) as registrar:
        retries = registrar.add_trigger(lambda: print("retrying"), Backoff())
        retries.future.result()
        prices.warm.wait()
