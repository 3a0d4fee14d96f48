"""Open a report in headless Chromium: python -m tests.report.browse REPORT.html [options]

It tries the first table's filter and sorting, and prints what it saw as JSON. With --picture it
saves the first screen instead, as for the README. With --fit it lists what is cut off in these
reports at 1280 and at 390 pixels, and with --picture too it saves each whole page beside it.
"""

import argparse
import json
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

_CHARTS = """charts => charts.map(chart => ({
    section: chart.closest("section").id,
    marks: chart.querySelectorAll(".point, .js-line, .hm image").length,
    spills: chart.querySelector("svg").clientWidth > chart.clientWidth + 1,
}))"""
_CUT_OFF = """() => {
    const within = (inner, outer) => ["left", "top"].every(side => inner[side] >= outer[side] - 1)
        && ["right", "bottom"].every(side => inner[side] <= outer[side] + 1);
    const box = element => element.getBoundingClientRect();
    const wide = [...document.querySelectorAll("html, .scroll, article, figure, pre, dl")]
        .filter(element => element.scrollWidth > element.clientWidth + 1);
    if (innerWidth > 1000) wide.push(...document.querySelectorAll(".stacked"));
    const clipped = [...document.querySelectorAll(".chart text")]
        .filter(text => box(text).width && !within(box(text), box(text.closest("svg"))));
    const place = element => element.closest("section")?.id;
    return [...wide, ...clipped].map(x => `${place(x)} ${x.tagName} ${x.textContent.slice(0, 60)}`);
}"""
_NEXT_FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
_INK = "() => document.querySelector('.chart .xtick text').style.fill"


def wait_for_charts(page):
    page.wait_for_selector("body[data-drawn]", state="attached")


def explore(page, word):
    seen = {"charts": page.eval_on_selector_all(".chart", _CHARTS)}
    seen["dead links"] = page.eval_on_selector_all(
        "a[href^='#']", "all => all.map(a => a.hash).filter(id => !document.querySelector(id))"
    )
    seen["injected"] = page.locator("img, .chart a, .chart tspan[style*=bold]").count()
    seen["text"] = page.locator("main").text_content()
    table = page.locator("#figures .listing").first
    rows = table.locator("tbody tr")
    seen["rows"] = rows.count()
    table.locator("input").fill(word)
    seen["filtered"] = rows.all_text_contents()
    heading = table.locator("th", has_text="throughput")
    column = heading.evaluate("heading => heading.cellIndex") + 1
    heading.click()
    seen["sorted"] = rows.locator(f"td:nth-child({column})").all_text_contents()
    gallery = page.locator("#inference")
    gallery.locator("input").fill(word)
    seen["filtered charts"] = gallery.locator("figure:has(.point) figcaption").all_text_contents()
    seen["inks"] = [page.evaluate(_INK)]
    page.emulate_media(color_scheme="dark")
    page.wait_for_timeout(200)
    wait_for_charts(page)
    seen["inks"].append(page.evaluate(_INK))
    return seen


def cut_off(page, reports, pictures):
    found = {}
    for report in reports:
        page.goto(report.resolve().as_uri())
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 900})
            page.evaluate(_NEXT_FRAMES)
            wait_for_charts(page)
            if pictures:
                page.screenshot(path=report.with_name(f"{width}.png"), full_page=True)
            found[f"{report.parent.name} at {width}"] = page.evaluate(_CUT_OFF)
        page.set_viewport_size({"width": 1280, "height": 900})
    return {"cut off": found}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("report", type=Path)
    parser.add_argument("--filter", default="")
    parser.add_argument("--picture", type=Path)
    parser.add_argument("--fit", type=Path, nargs="+", default=[])
    parser.add_argument("--height", type=int, default=900)
    parser.add_argument("--dark", action="store_true")
    options = parser.parse_args()
    errors, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": 1280, "height": options.height},
            color_scheme="dark" if options.dark else "light",
        )
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(options.report.resolve().as_uri())
        wait_for_charts(page)
        if options.picture:
            page.screenshot(path=options.picture)
        seen = {} if options.picture else explore(page, options.filter)
        seen |= cut_off(page, options.fit, options.picture)
        browser.close()
    print(json.dumps(seen | {"errors": errors, "requests": requests}))


if __name__ == "__main__":
    main()
