"""Declaring jobs in code."""

import pytest

import backbeat.beat
from backbeat.exceptions import BackbeatWarning
from backbeat.schedules import crontab


def test_periodic_tasks_and_decorated_jobs_join_the_settings(world):
    app = world.make_app({"set": {"schedule": 1}})
    app.scheduled(fixed_rate=1, name="decorated")(lambda: None)
    app.scheduled(cron="-", name="off")(lambda: None)

    @app.on_after_configure.connect
    def add(sender, **_):
        sender.add_periodic_task(1.0, app.tasks["work"], args=[7], name="added", expires=10)

    world.beats.append(backbeat.beat.Service(app, clock=world.clock).get_scheduler())
    world.run_for(1)
    assert {message.job: message.args for message in world.take()} == {"set": [], "decorated": [], "added": [7]}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "exactly one of"),
        ({"cron": "61 * * * *"}, "minute"),
        ({"fixed_rate": 1, "missed": "al"}, "Did you mean 'all'"),
        ({"fixed_delay": 1, "overlap": "allow"}, "cannot go with fixed_delay"),
        ({"fixed_rate": 1, "args": "abc"}, "args must be a list"),
        ({"fixed_rate": 1, "exclude": ["soon"]}, "exclude: 'soon' is not a time"),
        ({"fixed_rate": 1, "deadline": 0}, "deadline: expected a duration above zero"),
        ({"fixed_rate": 1, "name": "a\nb"}, "printable"),
    ],
)
def test_a_wrong_job_is_refused_where_it_is_written(world, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        world.make_app().scheduled(**keywords)(lambda: None)


@pytest.mark.parametrize("keyword", ["timezone", "tz", "day_of_week", "minutes", "enabled", "max_instances"])
def test_another_schedulers_keyword_gets_advice(world, keyword):
    with pytest.warns(BackbeatWarning, match=f"unknown keyword, '{keyword}'. It only .* task. [A-Z]"):
        world.make_app().scheduled(cron="0 4 * * *", **{keyword: 1})(lambda: None)


def test_the_decorator_takes_a_schedule_and_warns_of_a_keyword_that_does_nothing(world):
    with pytest.warns(BackbeatWarning, match="'colour'"):
        world.make_app().scheduled(schedule=crontab(0, 4), name="job", colour="red")(lambda: None)
    assert world.live.get("job").schedule == "at 04:00 every day"
