from django.db import transaction

from orders.models import Order
from orders.tasks import confirm


@transaction.atomic
def place(item: str) -> Order:
    order = Order.objects.create(item=item)
    confirm.delay_on_commit(order.pk)  # With `delay`, a worker could look for the row before it exists.
    return order
