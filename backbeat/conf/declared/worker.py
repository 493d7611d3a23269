from backbeat.conf.kinds import boolean, choice, class_or_name, duration, names, optional, period, text, whole
from backbeat.conf.setting import Setting

_LINE = "[%(asctime)s: %(levelname)s/%(processName)s] %(message)s"


class WorkerSettings:
    """Worker"""

    worker_pool = Setting(
        class_or_name, "prefork", "`prefork`, `threads`, `solo`, `gevent`, `eventlet`, `asyncio`, or a class."
    )
    worker_concurrency = Setting(
        optional(whole(0, 100_000)),
        None,
        "Tasks run at once. By default one for each CPU, or 100 on a green or asyncio pool.",
    )
    worker_pool_start_method = Setting(
        optional(choice("fork", "spawn", "forkserver")),
        None,
        "How prefork makes its children. By default `fork`, and `spawn` on macOS.",
    )
    worker_prefetch_multiplier = Setting(
        whole(0),
        128,
        "The most messages held for each slot of the pool. A worker holds that many only while tasks are very short.",
    )
    worker_disable_prefetch = Setting(boolean, False, "The same as a multiplier of 1.")
    worker_lease = Setting(period, 15, "How long after a worker's last sign of life its tasks go to other workers.")
    worker_max_tasks_per_child = Setting(optional(whole(1)), None, "Replace a prefork child after this many tasks.")
    worker_max_memory_per_child = Setting(
        optional(whole(1)), None, "Replace a prefork child once it has held this many KiB."
    )
    worker_autoscale_keepalive = Setting(period, 30, "How long `--autoscale` keeps slots that it does not need.")
    worker_disable_rate_limits = Setting(boolean, False, "Ignore every `rate_limit`.")
    worker_timer = Setting(optional(class_or_name), None, "The timer's class, wherever no Hub runs.")
    worker_timer_precision = Setting(period, 1, "The longest that the timer sleeps.")
    worker_shutdown_timeout = Setting(
        optional(duration), None, "How long a warm shutdown waits for tasks before it turns cold. By default, for ever."
    )
    worker_step_stop_timeout = Setting(period, 10, "How long a step may take to stop before it is left behind.")
    worker_disabled_steps = Setting(names, [], "Steps to leave out, by label, such as `Heart`.")
    worker_send_task_events = Setting(boolean, False, "Send an event for each change of a task's state (`-E`).")
    event_exchange = Setting(text, "celeryev", "The exchange of events.")
    event_serializer = Setting(text, "json", "The serialiser of events.")


def _line_format(value: object) -> str:
    return _LINE if text(value).lower() == "text" else text(value)


class LogSettings:
    """Logs"""

    worker_hijack_root_logger = Setting(boolean, True, "Replace the root logger's handlers with the worker's.")
    worker_log_color = Setting(optional(boolean), None, "Colour the log. By default, on a terminal.")
    worker_log_format = Setting(_line_format, _LINE, "The format of a line; or `json`, or `text` for this one.")
    worker_task_log_format = Setting(
        text,
        "[%(asctime)s: %(levelname)s/%(processName)s] %(task_name)s[%(task_id)s]: %(message)s",
        "The format of a line that is logged while a task runs.",
    )
    worker_redirect_stdouts = Setting(boolean, True, "Log what tasks print.")
    worker_redirect_stdouts_level = Setting(
        choice("debug", "info", "warning", "error", "critical"), "warning", "The level of those lines."
    )
