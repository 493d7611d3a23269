"""taskiq on Redis streams, the one of its Redis brokers that acknowledges."""

from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.apps import BROKER_URL, STORES_RESULTS, work

broker = RedisStreamBroker(BROKER_URL)
if STORES_RESULTS:
    broker = broker.with_result_backend(RedisAsyncResultBackend(BROKER_URL))


@broker.task(task_name="job")
async def job(number, payload):
    return await work.run_async(number, payload)


@broker.task(task_name="blocking_job")
def blocking_job(number, payload):
    return work.run(number, payload)


connect = broker.startup
send = blocking_job.kiq if work.body else job.kiq
