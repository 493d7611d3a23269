from backbeat import shared_task
from backbeat.utils.log import get_task_logger
from orders.models import Order

logger = get_task_logger(__name__)


@shared_task
def confirm(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    order.confirmed = True
    order.save()
    logger.info("confirmed %s", order.item)


@shared_task
def count_unconfirmed() -> int:
    return Order.objects.filter(confirmed=False).count()
