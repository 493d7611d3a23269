"""Lesser names of Celery's API that projects use."""

import logging

import pytest

from backbeat import App, Task, group, uuid
from backbeat.app.log import TaskFormatter
from backbeat.exceptions import ImproperlyConfigured
from backbeat.result import result_from_tuple


@pytest.fixture
def app(tmp_path):
    with App("shop", home=str(tmp_path)) as app:
        app.task(lambda *args, **kwargs: [*args, *kwargs.values()], name="echo")
        yield app


@pytest.fixture
def echo(app):
    return app.tasks["echo"]


def test_names_that_celery_projects_use(app, echo):
    class Labelled(Task):
        def shadow_name(self, args, kwargs, options):
            return f"label-{args[0]}"

    whose = app.task(lambda self, *_: self.request.id, name="whose", bind=True, base=Labelled)
    assert app.prepare("whose", [7]).message.headers["shadow"] == "label-7"
    whose.push_request(id="pushed")
    assert whose.run() == TaskFormatter("%(task_id)s").format(logging.makeLogRecord({})) == "pushed"
    whose.pop_request()
    assert whose.run() is None

    sent = group(echo.s()).delay()
    app.backend.mark_as_done(task_id := uuid(), sent)
    assert result_from_tuple(app.AsyncResult(task_id).get(no_ack=False)).results == sent.results
    app.backend.mark_as_failure(task_id, KeyError())
    assert app.AsyncResult(task_id).failed()

    app.amqp.queues.select_add("extra")
    assert [queue.name for queue in app.router.with_late_choices(app.router.declared)] == ["celery", "extra"]
    with pytest.raises(ImproperlyConfigured, match=r"App\(loader="):
        App(autofinalize=True, loader="mine:Loader", set_as_current=False)
