"""huey, on Redis or on SQLite. It has no acknowledgements: a task is gone once it is fetched."""

from huey import RedisHuey, SqliteHuey

from benchmarks.apps import BROKER_URL, STORES_RESULTS, work

if BROKER_URL.startswith("sqlite"):
    huey = SqliteHuey("bench", filename=BROKER_URL.removeprefix("sqlite:///"), results=STORES_RESULTS)
else:
    huey = RedisHuey("bench", url=BROKER_URL, results=STORES_RESULTS)

send = huey.task(name="job")(work.run)
