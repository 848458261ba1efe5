"""A gate's result as JUnit XML and as Markdown for a job summary."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

from edgeprune.harness.results import GateResult
from edgeprune.harness.wording import CHECK_COLUMNS, check_row, gate_details, headline, printable


def junit(result: GateResult) -> str:
    """One test case a limit. An inconclusive one is an error, not a skip, which CI would show as green."""
    verdicts = [check.verdict for check in result.checks]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="edgeprune gate",
        tests=str(len(verdicts)),
        failures=str(verdicts.count("fail")),
        errors=str(verdicts.count("inconclusive")),
    )
    subject = printable(f"{result.model} on {result.setup.target}")
    for check in result.checks:
        name, measured, limit, verdict = check_row(check)
        message = f"{verdict}: {name} is {measured}; the limit is {limit}"
        case = ElementTree.SubElement(suite, "testcase", classname=subject, name=name)
        if verdict != "pass":
            tag = "failure" if verdict == "fail" else "error"
            ElementTree.SubElement(case, tag, type=verdict, message=message).text = message
        ElementTree.SubElement(case, "system-out").text = message
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, gate_details(result)))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode")


def markdown(result: GateResult) -> str:
    table = [CHECK_COLUMNS, ["---"] * len(CHECK_COLUMNS), *map(check_row, result.checks)]
    details = [f"- {_literal(line)}" for line in gate_details(result)]
    return "\n".join([f"### {_literal(headline(result))}", "", *map(_row, table), "", *details])


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _literal(text: str) -> str:
    """Escape whatever could start emphasis, code, HTML, a link, maths, a mention or an emoji."""
    return re.sub(r"[\\`*_\[\]<>&|~$#!@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))
