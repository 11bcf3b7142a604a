"""The controller drops what it gets for an engine that has yet to connect."""

import asyncio
from types import SimpleNamespace

from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.protocol.saves import DropSave


class Controller:
    is_connected = False

    def prepare(self, *_):
        reply = asyncio.get_running_loop().create_future()
        answer = {"content": {"result": None}}
        return reply, lambda: self.is_connected and reply.set_result(answer)


def test_a_request_to_a_rank_that_is_starting_is_answered_once_it_has():
    async def ask_early():
        controller = Controller()
        member = RankHandle(SimpleNamespace(rank=1, uid="1"), None, controller, lambda: None)
        early = member.post(DropSave("a"))
        controller.is_connected = True
        member.feed.announced.set()
        await member.reach()
        return await asyncio.wait_for(early, 10)

    assert asyncio.run(ask_early()) == {"content": {"result": None}}
