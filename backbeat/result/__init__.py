"""Tasks' results, as their callers see them."""

from backbeat.result.caller import allow_join_result
from backbeat.result.groups import GroupResult, ResultSet, result_from_tuple
from backbeat.result.single import AsyncResult, EagerResult

__all__ = ["AsyncResult", "EagerResult", "GroupResult", "ResultSet", "allow_join_result", "result_from_tuple"]
