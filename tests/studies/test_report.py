"""A study's report in a real browser."""

import struct
from xml.etree import ElementTree

import pandas as pd

import cotinterp as ci
from cotinterp.plots.charts import bars, metric_map
from cotinterp.runs.report import write_report

import tiny


def drawn(page):
    page.wait_for_selector("figcaption button[disabled]", state="detached")
    return page


def test_findings_come_first_with_their_caveats_and_figures_export(run, visit):
    page = drawn(visit(run.report))
    assert page.locator(".findings li").all_text_contents() == run.findings
    assert page.locator(".findings .interval").count() > 5
    assert page.locator(".findings").count() == page.locator(".findings .caveats").count()
    tops = [page.locator(s).bounding_box()["y"] for s in (".findings >> nth=-1", "#figure-1")]
    assert tops == sorted(tops)
    assert page.locator(".figure .main-svg .xtitle").count() == len(run.figures) >= 3
    assert page.locator(".figure .main-svg .ytitle").count() == len(run.figures)
    saved = {}
    for kind in ("svg", "png"):
        with page.expect_download() as download:
            page.click(f"#figure-2 button[value={kind}]")
        assert download.value.suggested_filename == f"figure-2.{kind}"
        saved[kind] = download.value.path().read_bytes()
    assert run.figures[2].layout.yaxis.title.text in ElementTree.XML(saved["svg"]).itertext()
    assert struct.unpack(">II", saved["png"][16:24]) == (2280, 1200)
    assert page.text_content("#command").startswith("cotinterp run THIS_FOLDER/config.yaml")
    page.click("[name=next]")
    left, right = page.locator(".pane .id").all_text_contents()
    assert "/unhinted" in left and "/unhinted" not in right and tiny.MARKUP in left
    assert tiny.MARKUP in page.text_content(".question") and page.locator(".chart").count() == 2


def test_markup_stays_text_and_a_listed_trace_opens_in_the_viewer(run, visit, tmp_path):
    text, wanted = f"{tiny.MARKUP}<a href='#x'>y</a>", run.traces[-3].id
    series = {text: {text: ci.Metric(text, 0.5, 0.25, 0.75, 4, {text: text})}}
    figures = [bars(series, text, text, x=text), metric_map(series, text, [text] * 3)]
    table = pd.DataFrame({"trace": [wanted], text: [text]})
    measured = ci.Result(text, [series[text][text]], [text], [text], figures, tables={text: table})
    write_report(run, [measured], tmp_path, text)
    page = drawn(visit(tmp_path / "report.html"))
    for part in ("h3", "li", ".caveats", "caption", "details td", "pre", "g.xtick", ".ytitle"):
        assert text in page.text_content(part), part
    assert not page.locator("a:text-is('y')").count()
    page.click("td.trace a")
    assert wanted in page.locator(".pane .id").all_text_contents()
