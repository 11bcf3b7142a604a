"""The summary table, and JUnit XML."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from ddpkernel.render.tables import text_table
from ddpkernel.runner.run import Outcome

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_ELEMENTS = {"passed": None, "skipped": "skipped", "broken": "error"}


def title(outcome: Outcome) -> str:
    return str(outcome.path) + (f" on {outcome.ranks} rank(s)" if outcome.ranks else "")


def summary(outcomes: Sequence[Outcome]) -> str:
    rows = [
        (str(o.path), str(o.ranks or ""), o.status, f"{o.seconds:.1f} s", o.summary[:120])
        for o in outcomes
    ]
    counts = Counter(outcome.status for outcome in outcomes)
    total = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"{text_table([('notebook', 'ranks', 'result', 'time', ''), *rows])}\n\n{total}"


def exit_code(outcomes: Sequence[Outcome]) -> int:
    statuses = {outcome.status for outcome in outcomes}
    return 2 if "broken" in statuses else 1 if statuses - {"passed", "skipped"} else 0


def junit(outcomes: Sequence[Outcome]) -> str:
    def text(value: str) -> str:
        return _NOT_IN_XML.sub("\ufffd", value)

    kinds = [_ELEMENTS.get(outcome.status, "failure") for outcome in outcomes]
    counts = {"tests": len(kinds), "failures": kinds.count("failure")}
    counts |= {"errors": kinds.count("error"), "skipped": kinds.count("skipped")}
    root = ElementTree.Element("testsuites")
    totals = {name: str(count) for name, count in counts.items()}
    suite = ElementTree.SubElement(root, "testsuite", totals, name="ddpkernel")
    for outcome, kind in zip(outcomes, kinds, strict=True):
        case = ElementTree.SubElement(suite, "testcase", name=text(title(outcome)))
        case.attrib.update(classname=text(outcome.path.stem), time=f"{outcome.seconds:.3f}")
        if kind:
            ElementTree.SubElement(case, kind, message=text(outcome.summary)).text = text(
                outcome.details
            )
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
