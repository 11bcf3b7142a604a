"""Tables, as plain text and as HTML."""

from collections.abc import Sequence

from ddpkernel.protocol.events import Bundle
from ddpkernel.render.ansi import as_html

Rows = Sequence[Sequence[str]]


def text_table(rows: Rows) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )


def table(caption: str, header: Sequence[str], rows: Rows, footer: str = "") -> Bundle:
    def html_row(cells: Sequence[str], tag: str) -> str:
        style = 'style="text-align: left"'
        return f"<tr>{''.join(f'<{tag} {style}>{as_html(cell)}</{tag}>' for cell in cells)}</tr>"

    html = (
        f"<p>{as_html(caption)}</p><table><thead>{html_row(header, 'th')}</thead>"
        f"<tbody>{''.join(html_row(row, 'td') for row in rows)}</tbody></table>"
        + (f"<pre>{as_html(footer)}</pre>" if footer else "")
    )
    text = "\n".join(filter(None, [caption, text_table([header, *rows]), footer]))
    return {"text/plain": text, "text/html": html}


def paragraph(text: str) -> Bundle:
    lines = map(as_html, text.split("\n"))
    return {"text/plain": text, "text/html": f"<p>{'<br>'.join(lines)}</p>"}


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def seconds_text(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.{int(seconds < 10)}f} s"


def joined(*tables: Bundle) -> Bundle:
    return {
        "text/plain": "\n\n".join(part["text/plain"] for part in tables),
        "text/html": "".join(part["text/html"] for part in tables),
    }


def bar(share: float, width: int = 20) -> str:
    whole, eighths = divmod(round(share * width * 8), 8)
    return "\u2588" * whole + (chr(0x2590 - eighths) if eighths else "")
