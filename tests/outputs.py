"""What ranks emit, and the page that a CellOutput makes of it, with no processes."""

import random

from harness import Cell
from hypothesis import strategies as st

from ddpkernel.output.cell import CellOutput
from ddpkernel.output.displays import Displays
from ddpkernel.protocol.events import Clear, Display, RawWrite, Warned, Write


def printed(*texts, stream="stdout"):
    return [Write(stream, part) for text in texts for part in (text, "\n")]


def shown(text, display_id=None, kind="display_data"):
    return Display(kind, {"text/plain": text}, {}, display_id)


class Run:
    """A CellOutput, and the page that its messages make."""

    def __init__(self, size, limit=1_000_000, live=True, in_place=False):
        self.output = CellOutput("c", 1, limit, live, Displays(), in_place)
        self.output.begin(tuple(range(size)))
        self.page, self.now, self.spilled = Cell("c"), 0.0, {}
        self.heights = []

    def publish(self, messages):
        for kind, content in messages:
            if kind == "update_display_data":
                self.page.update(content)
            self.page.receive({"msg_type": kind, "content": dict(content)})
        self.heights.append(self.page.text.count("\n"))

    def add(self, rank, events):
        self.output.add(rank, events, self.now)
        self.spill(rank, final=False)

    def spill(self, rank, final):
        text = self.output.transcripts[rank].record.take_spill(final)
        self.spilled[rank] = self.spilled.get(rank, "") + text

    def wait(self, seconds):
        self.now += seconds
        self.publish(self.output.tick(self.now))

    def finish(self):
        def explain_gap():
            for rank in self.output.transcripts:
                self.spill(rank, final=True)
            return "[gap]\n"

        self.output.end(explain_gap)
        self.publish(self.output.finish())
        return self.page


def settled(*ranks, **options):
    run = Run(len(ranks), **options)
    for rank, events in enumerate(ranks):
        run.add(rank, events)
    return run.finish()


def shuffled(ranks, seed, **options):
    """The same events, in some arrival order, with descriptor text cut anywhere."""
    chance, run = random.Random(seed), Run(len(ranks), **options)
    queues = {rank: list(events) for rank, events in enumerate(ranks) if events}
    while queues:
        rank = chance.choice(sorted(queues))
        event = queues[rank].pop(0)
        if isinstance(event, RawWrite) and len(event.text) > 1 and chance.random() < 0.5:
            cut = chance.randrange(1, len(event.text))
            queues[rank].insert(0, RawWrite(event.stream, event.text[cut:]))
            event = RawWrite(event.stream, event.text[:cut])
        run.add(rank, [event])
        run.wait(chance.choice([0, 0, 0.05, 0.3]))
        queues = {rank: queue for rank, queue in queues.items() if queue}
    return run.finish()


streams = st.sampled_from(["stdout", "stderr"])
texts = st.text("ab \n\r", max_size=6)
events = st.one_of(
    st.builds(Write, streams, texts),
    st.builds(RawWrite, streams, texts.filter(bool)),
    st.builds(shown, st.sampled_from("xy"), st.sampled_from([None, "1", "2"])),
    st.builds(shown, st.sampled_from("yz"), st.sampled_from("12"), st.just("update_display_data")),
    st.builds(Warned, st.just("UserWarning"), st.sampled_from("vw"), st.just(""), st.booleans()),
    st.builds(Clear, st.booleans()),
)
