from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from edgeprune.harness import ci, gate
from tests.harness.doubles import DeviceDouble, files

NAME = "<b>[x](y) `c` *d* &amp; | \x1b\n# e"


@pytest.fixture
def result(monkeypatch, tmp_path):
    DeviceDouble(monkeypatch, {NAME: 2})
    (model,) = files(tmp_path, NAME)
    return gate(model, "cpu", baseline=model, max_slowdown=0, max_latency_ms=1, max_size_mb=1)


def test_junit_has_a_case_for_each_limit(result):
    suite = ElementTree.fromstring(ci.junit(result)).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    first_children = {case.get("name"): case[0].tag for case in suite.iter("testcase")}
    assert first_children == {"file size": "system-out", "slowdown": "error", "median latency": "failure"}


def test_markdown_has_the_table_and_keeps_names_as_text(result):
    page = ElementTree.fromstring(f"<div>{MarkdownIt().enable('table').render(ci.markdown(result))}</div>")
    assert len(page[0]) == 0
    assert page[0].text.startswith("Gate failed")
    assert "<b>[x](y) `c` *d* &amp; |   # e" in page[0].text
    assert [row[3].text for row in page.find("table/tbody")] == ["pass", "inconclusive", "fail"]
