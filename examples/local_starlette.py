"""Local jobs in a web application. Run it with: uvicorn --app-dir examples local_starlette:application

FastAPI takes the same lifespan: `FastAPI(lifespan=lifespan)`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from backbeat.local import enable_scheduling, scheduled


class Rates:
    refreshes = 0

    @scheduled(fixed_delay="${rates.refresh:5s}")
    async def refresh(self) -> None:
        # This runs on the server's own loop, so it may share its clients and needs no lock.
        await asyncio.sleep(0.01)
        self.refreshes += 1


rates = Rates()


@asynccontextmanager
async def lifespan(application: Starlette) -> AsyncIterator[None]:
    async with enable_scheduling(rates):
        yield


async def status(request: Request) -> JSONResponse:
    return JSONResponse({"refreshes": rates.refreshes})


application = Starlette(routes=[Route("/", status)], lifespan=lifespan)
