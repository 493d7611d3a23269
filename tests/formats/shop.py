"""The app whose stored data is kept here. Nothing of it expires, so that the data opens in any year."""

from backbeat import App

app = App("shop", result_expires=None, control_revoke_expires="36500d", beat_history_age="36500d")


@app.task
def add(x, y):
    return x + y


@app.task
def total(numbers):
    return sum(numbers)


@app.scheduled(cron="0 4 29 2 *", zone="Europe/Berlin", missed="skip")
def leap_day():
    return "leapt"
