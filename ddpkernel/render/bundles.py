"""Shows several ranks' rich outputs inside a single one."""

from collections.abc import Sequence

from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.render.ansi import as_html
from ddpkernel.render.labels import label, label_lines

Variants = Sequence[tuple[Ranks, Bundle]]


def is_plain(data: Bundle) -> bool:
    return data.keys() == {"text/plain"}


def labelled_plain(ranks: Ranks, data: Bundle) -> str:
    return label_lines(label(ranks), str(data.get("text/plain", ""))).removesuffix("\n")


def stacked(variants: Variants) -> Bundle:
    """One variant under another, each with its label."""
    text = "\n".join(labelled_plain(ranks, data) for ranks, data in variants)
    if all(is_plain(data) for _, data in variants):
        return {"text/plain": text}
    return {"text/plain": text, "text/html": _stacked_html(variants)}


def folded(variants: Variants) -> Bundle:
    """Like stacked, but closed until it is clicked."""
    ranks = [rank for group, _ in variants for rank in group]
    summary = f"{len(variants)} more, from {name_ranks(ranks)}"
    return {
        "text/plain": stacked(variants)["text/plain"],
        "text/html": f"<details><summary>{summary}</summary>{_stacked_html(variants)}</details>",
    }


def _stacked_html(variants: Variants) -> str:
    return "".join(
        f"<pre>{as_html(labelled_plain(ranks, data))}</pre>"
        if (body := _html(data)) is None
        else f"<pre>{label(ranks)}</pre><div>{body}</div>"
        for ranks, data in variants
    )


def _html(data: Bundle) -> str | None:
    if "text/html" in data:
        return str(data["text/html"])
    for mime in ("image/png", "image/jpeg", "image/gif"):
        if mime in data:
            return f'<img src="data:{mime};base64,{as_html(str(data[mime]))}">'
    for mime in ("text/markdown", "text/latex"):
        if mime in data:
            return f"<pre>{as_html(str(data[mime]))}</pre>"
    return str(data["image/svg+xml"]) if "image/svg+xml" in data else None
