"""The smallest app. Run it with: backbeat -A shop worker -B"""

from backbeat import App

app = App("shop")


@app.task
def add(x: int, y: int) -> int:
    return x + y


@app.scheduled(fixed_rate=5)
def poll() -> None:
    print("polling")


@app.scheduled(cron="0 4 * * *", zone="Europe/Berlin")
def nightly_report() -> None:
    print("reporting")
