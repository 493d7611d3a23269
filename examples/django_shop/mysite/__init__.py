# So that `shared_task` finds this app in every Django process.
from mysite.backbeat import app

__all__ = ["app"]
