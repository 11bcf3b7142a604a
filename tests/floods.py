"""Cells that emit without end, and what Jupyter's server would make of their messages."""

import json

FLOODS = {
    "lines": "i = 0\nwhile True: i += 1; print(i, rank)",
    "one 100 MB line": "while True: print('x' * 100_000_000)",
    "binary bytes": "while True: os.write(1, os.urandom(1 << 16))",
    "control characters": "while True: os.write(1, bytes(1 << 16))",
    "empty lines": "while True: os.write(1, b'\\n' * 65536)",
    "both streams": "while True: print(1); print(2, file=sys.stderr)",
    "a redrawn line": "i = 0\nwhile True: i += 1; print(i, end='\\r')",
    "displays": "i = 0\nwhile True: i += 1; display((i, rank))",
    "display updates": "all = [display(i, display_id=True) for i in range(300)]\n"
    "while True: [one.update(time.time()) for one in all]",
    "clearing": "from IPython.display import clear_output\n"
    "while True: clear_output(wait=True); print('y' * 400_000)",
    "warnings": "i = 0\nwhile True: i += 1; warnings.warn(str(i))",
    "100 MB displays": "while True: display({'text/html': 'x' * 100_000_000}, raw=True)",
}


def share_of_rate_limits(messages):
    """At the worst moment. The server allows 3,000 messages, and 3 MB of streams, in any 3 s."""
    sent = [
        (
            message["header"]["date"].timestamp(),
            len(json.dumps(message["content"], ensure_ascii=False).encode()) + 700
            if message["msg_type"] == "stream"
            else 0,
        )
        for message in messages
    ]
    worst, first, size = 0, 0, 0
    for last, (now, more) in enumerate(sent):
        size += more
        while sent[first][0] <= now - 3:
            size, first = size - sent[first][1], first + 1
        worst = max(worst, (last - first + 1) / 3000, size / 3e6)
    return worst
