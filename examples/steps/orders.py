"""A consumer of messages that are not tasks. Run it with: backbeat -A orders worker"""

from kombu import Consumer, Exchange, Queue

from backbeat import App, bootsteps

app = App("orders")
ORDERS = Queue("orders", Exchange("orders"), "orders")


class OrderConsumer(bootsteps.ConsumerStep):
    def get_consumers(self, channel):
        return [Consumer(channel, [ORDERS], callbacks=[self.on_order], accept=["json"])]

    def on_order(self, body, message):
        ship.delay(body["order"])  # This runs on the worker's loop, so the slow part goes to a task.
        message.ack()


app.steps["consumer"].add(OrderConsumer)


@app.task
def ship(order):
    print(f"Shipped order {order}")
