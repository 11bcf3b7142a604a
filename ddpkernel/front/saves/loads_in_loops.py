"""Tells a rank that has come to a `%ddp load` inside a block where the save is."""

import asyncio

import msgspec

from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.saves.directory import verify
from ddpkernel.front.saves.inventories import refuse_other_size
from ddpkernel.front.saves.saves import Saves
from ddpkernel.front.syntax import load_in_a_block
from ddpkernel.protocol.debug import Answer
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.events import Prompt
from ddpkernel.protocol.saves import PrepareLoad


async def answer(saves: Saves, member: RankHandle, size: int, prompt: Prompt) -> None:
    reply: PrepareLoad | str
    try:
        name, *variables = load_in_a_block(prompt.text)
        save = await asyncio.to_thread(saves.catalogue.find, name)
        await asyncio.to_thread(verify, save)
        refuse_other_size(save.name, save.manifest, size)
        reply = PrepareLoad(str(save.path), save.manifest, tuple(variables))
    except (KernelError, OSError) as error:
        reply = str(error)
    member.post(Answer(prompt.number, msgspec.json.encode(reply).decode()))
