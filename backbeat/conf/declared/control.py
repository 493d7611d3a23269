from backbeat.conf.kinds import boolean, period, text
from backbeat.conf.setting import Setting


class ControlSettings:
    """Remote control and events"""

    worker_enable_remote_control = Setting(boolean, True, "Answer remote commands, and heed revocations.")
    control_exchange = Setting(text, "celery", "Workers hear the commands that are sent under this name.")
    control_revoke_expires = Setting(period, 30 * 86400, "How long a revoked id is remembered.")
    event_queue_prefix = Setting(text, "celeryev", "How the name of a receiver's queue begins.")
    event_queue_ttl = Setting(period, 5, "How long RabbitMQ keeps an event for a slow receiver.")
