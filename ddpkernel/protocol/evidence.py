"""What ranks observe of training, from which the front finds mistakes that raise nothing."""

from msgspec import Struct

from ddpkernel.protocol.ranksets import Ranks


class _Evidence(Struct, frozen=True, tag=True):
    pass


class Weights(_Evidence, frozen=True):
    """A sample of each parameter of a DDP model, after a step."""

    model: str
    digests: dict[str, int]
    rates: tuple[float, ...]
    bypassed: bool  # the step's forward did not go through DDP
    unreduced: bool  # it did, and DDP saw no backward
    unfinished: bool  # it saw one, which some parameter took no part in
    unknown: tuple[str, ...]  # parameters that DDP was not built over
    to_copy: tuple[str, ...]  # the variables that hold it and its optimizer


class Batches(_Evidence, frozen=True):
    """A sample of the inputs of a data-parallel model's first few steps."""

    model: str
    digests: tuple[int, ...]


class Share(_Evidence, frozen=True):
    """A DistributedSampler that training draws from."""

    length: int
    replicas: int
    rank: int
    order: tuple[int, int] | None  # its seed and epoch, if it shuffles


class Split(_Evidence, frozen=True):
    dataset: int  # digests, of what can be told without reading it, and of the result
    indices: int
    library: str


class Written(_Evidence, frozen=True):
    path: str


class Logged(_Evidence, frozen=True):
    """A curve that a SummaryWriter has added to."""

    folder: str
    tag: str


class NotANumber(_Evidence, frozen=True):
    """An optimizer's weights are. The rest is where this rank first saw one."""

    optimizer: str
    step: int | None
    stage: int  # an index into STAGES


STAGES = ("input", "output", "gradient")


class Finding(_Evidence, frozen=True):
    """A mistake that one rank can see alone."""

    kind: str
    message: str


Evidence = Weights | Batches | Share | Split | Written | Logged | NotANumber | Finding


class Observation(Struct, frozen=True):
    key: str  # equal on the ranks that observe the same thing
    ranks: Ranks  # those ranks
    evidence: Evidence
    location: str
    filters: tuple[tuple[str, str], ...]  # Python's at that moment: an action and a message pattern
