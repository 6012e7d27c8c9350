"""Runs the web page in headless Chromium, whose WebGPU has its own WGSL compiler.

The adapter is held to WebGPU's default limits, with no f16 or subgroups. The page's report must
then agree with the host's.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = [
    "--headless",
    "--window-size=1000,1500",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"error: {name} is not on the path")


@contextmanager
def chromium(flags: list[str]) -> Iterator[webdriver.Chrome]:
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS + flags + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    browser = webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
    try:
        yield browser
    finally:
        browser.quit()


def text(browser: webdriver.Chrome, selector: str) -> list[str]:
    return [element.text for element in browser.find_elements("css selector", selector)]


def visit(browser: webdriver.Chrome, address: str, query: list[tuple[str, str]]) -> str:
    """Waits for the page to finish, and gives its last word. It must never stall for long."""
    browser.get(f"{address}?{urlencode(query)}")
    while browser.execute_script("return document.body.dataset.state") == "running":
        last = text(browser, "#status, #schemes")
        WebDriverWait(browser, 300, 1).until(
            lambda it, last=last: (  # type: ignore[misc]
                text(it, "#status, #schemes") != last or not text(it, "[data-state=running]")
            ),
            f"the page stalled at {last[0]!r}",
        )
    return text(browser, "#status")[0]


def require(condition: bool, problem: object) -> None:
    if not condition:
        sys.exit(f"error: {problem}")


def check(browser: webdriver.Chrome, address: str, target: str, options: Any) -> None:
    query = [("minimal", ""), ("as", target), *(("only", part) for part in options.only)]
    status = visit(browser, address, query)
    print(f"{text(browser, '#device')[0]}: {status}", flush=True)
    if options.screenshot:
        browser.save_screenshot(options.screenshot)
    require(status.endswith(" 0 failed."), "\n".join([status, *text(browser, "#failures li")]))
    shown = [len(text(browser, part)) for part in ("#schemes tbody tr", "#plot circle")]
    require(shown == [9, 8], f"the table and the plot show {shown} schemes")

    report = browser.execute_script(
        "return fetch(document.getElementById('report').href).then((file) => file.text())"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        path.write_text(report, encoding="utf-8")
        command = [options.lowbit, "conform", "--device", "host", "--against", str(path)]
        require(subprocess.run(command).returncode == 0, "the browser and the host differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", help="the folder that scripts/web wrote")
    parser.add_argument("lowbit", help="the lowbit binary")
    parser.add_argument("--targets", nargs="+", default=["wgsl", "wgsl-cpu"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--screenshot", help="a PNG file to write")
    options = parser.parse_args()

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=options.page))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}/"
    with chromium(["--disable-gpu", "--disable-software-rasterizer"]) as browser:
        status = visit(browser, address, [])
        require("no WebGPU adapter" in status, f"without WebGPU, the page says {status!r}")
    with chromium(SOFTWARE_WEBGPU) as browser:
        status = visit(browser, address, [("device", "<b>x</b>")])
        require("<b>x</b>" in status, f"a wrong device's name became {status!r}")
        for target in options.targets:
            check(browser, address, target, options)


if __name__ == "__main__":
    main()
