"""What the operator reads: status, metrics and the dashboard."""

from aiohttp import web

from proxy.web.endpoint import Endpoint, Visit, json_reply


async def status(visit: Visit) -> web.Response:
    service = visit.service
    history = service.monitor.history.describe(service.store.now())
    return json_reply({"store": service.store.health(), "history": history})


ENDPOINTS: list[Endpoint] = [Endpoint("GET", "/status", status, access="admin")]
