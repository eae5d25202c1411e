"""Drives JupyterLab in Chromium: the bars, an interrupt, a rerun and a kernel restart. Leaves screenshots in a folder.

It needs `chromium` on the PATH, and the extra `browser`.
"""

import argparse
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from common import table
from playwright.sync_api import expect, sync_playwright

SET_UP = """import sys, time, numpy as np, resumable
from resumable import tqdm, trange
{extra}
rng, weights = np.random.default_rng(0), np.zeros(3)"""
TRAIN = """with resumable.Run("runs/{name}", bar="{bar}"):
    for epoch in trange(3, desc="epoch"):
        bar = tqdm(range(40), desc="train", leave=False)
        for batch in bar:
            weights += rng.normal(size=3)
            bar.set_postfix(w=float(weights[0]))
            time.sleep(0.1)
print("exact:", (weights == sum(np.random.default_rng(0).normal(size=(120, 3)))).all())"""
LOOKS = {
    "widgets": ("auto", ""),
    "no-widgets": ("auto", "sys.modules['ipywidgets'] = None"),
    "rich": ("rich", ""),
    "progress": ("progress", ""),
}
OFFLINE = "--disable-quic --disable-background-networking --disable-component-update --disable-sync".split()


@contextmanager
def lab(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex()
    options = f"""--ip=127.0.0.1 --port={port} --no-browser --allow-root --expose-app-in-browser
        --LabApp.extension_manager=readonly --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"""
    env = os.environ | {"JUPYTER_TOKEN": token, "JUPYTER_CONFIG_DIR": f"{folder}/.config"}
    command = [sys.executable, "-m", "jupyterlab", *options.split(), "--LabApp.news_url="]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(0.2)
            yield lambda name: f"http://127.0.0.1:{port}/lab/workspaces/{name}/tree/{name}.ipynb?reset&token={token}"
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def try_out(page, name, pictures):
    def do(command):
        page.evaluate(f"() => {{ window.jupyterapp.commands.execute('{command}') }}")

    def see(pattern, picture):
        expect(output).to_contain_text(re.compile(pattern, re.DOTALL), use_inner_text=True)
        text = output.inner_text()
        page.screenshot(path=pictures / f"{name}-{picture}.png")
        assert not re.search(r"To exit|\x1b|\[[AJ]|Warning", text), text
        return text

    def interrupt():
        do("notebook:interrupt-kernel")
        return re.search(r"stopped at (epoch \d/3, train \d+/40)", see("stopped at.*Interrupted", "interrupted"))[1]

    kernel = "window.jupyterapp.shell.currentWidget.sessionContext"
    is_idle = (
        f"() => window.jupyterapp?.shell.currentWidget?.sessionContext && {kernel}.session?.kernel?.status == 'idle'"
    )
    page.wait_for_function(is_idle)
    cell = page.locator(".jp-CodeCell").nth(1)
    output = cell.locator(".jp-OutputArea")
    do("notebook:run-all-cells")
    see(r"0/3.*[12]\d/40", "bars")
    first = interrupt()
    cell.locator(".jp-InputPrompt").click()
    do("notebook:run-cell")
    see(rf"(?=.*resuming at {first})(?=.*1/3.*[12]\d/40)", "rerun")
    second = interrupt()
    page.evaluate(f"() => {kernel}.restartKernel()")
    page.wait_for_function(is_idle)
    do("notebook:run-all-cells")
    see(rf"(?=.*resuming at {second})(?=.*3/3).*exact: True", "restarted")
    return name, first, second, "exact"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    pictures, rows = parser.parse_args().pictures, []
    expect.set_options(timeout=90_000)
    with tempfile.TemporaryDirectory() as folder, lab(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for name, (bar, extra) in LOOKS.items():
            cells = map(nbformat.v4.new_code_cell, [SET_UP.format(extra=extra), TRAIN.format(name=name, bar=bar)])
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            nbformat.write(nbformat.v4.new_notebook(cells=list(cells), metadata=kernel), f"{folder}/{name}.ipynb")
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            page.set_default_timeout(120_000)
            page.goto(address(name))
            rows.append(try_out(page, name, pictures))
            page.close()
    table(["bars", "interrupted, then rerun", "interrupted, then restarted", "result"], rows)
