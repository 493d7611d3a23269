"""Dramatiq, with its default middleware, and publisher confirms on RabbitMQ."""

import dramatiq

from benchmarks.apps import BROKER_URL, STORES_RESULTS, work

if BROKER_URL.startswith("amqp"):
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    broker = RabbitmqBroker(url=BROKER_URL, confirm_delivery=True)
else:
    from dramatiq.brokers.redis import RedisBroker

    broker = RedisBroker(url=BROKER_URL)

options = {}
if STORES_RESULTS:
    from dramatiq.results import Results
    from dramatiq.results.backends import RedisBackend

    broker.add_middleware(Results(backend=RedisBackend(url=BROKER_URL)))
    options["store_results"] = True
dramatiq.set_broker(broker)


@dramatiq.actor(**options)
def job(number, payload):
    result = work.run(number, payload)
    return result if STORES_RESULTS else None  # It would warn of every result that it drops.


send = job.send
