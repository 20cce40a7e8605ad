import json
import os
import shutil
import subprocess
from html import unescape

import pytest

from nnunet_ramp.training.configure import configure
from tests.support import stock
from tests.support.phantoms import ONE_EACH, write_dataset
from tests.support.workspace import use_workspace

# The pages allow no script of their own, so another page frames them and reports what the browser made of them.
PROBE = """<!doctype html><meta charset="utf-8"><pre id="result"></pre>
<iframe src="{address}" style="width: {width}px; height: 800px" onload="
  const page = this.contentDocument, texts = query => [...page.querySelectorAll(query)].map(each => each.innerText);
  document.getElementById('result').textContent = JSON.stringify({{
    text: page.body.innerText,
    tags: [...new Set([...page.querySelectorAll('*')].map(each => each.localName))],
    widths: [...page.images].map(image => Math.min(image.naturalWidth, image.clientWidth || 1000)),
    addresses: [...page.querySelectorAll('[src], [href]')].map(each => (each.src || each.hash).slice(0, 10)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    alerts: texts('.alert'),
    scores: texts('table.scores tbody tr'),
  }})"></iframe>"""


@pytest.fixture
def browse(tmp_path):
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not on PATH")

    def load(page, width=1100):
        probe = tmp_path / "probe.html"
        probe.write_text(PROBE.format(address=page.as_uri(), width=width), encoding="utf-8")
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
        flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")
        command = [chromium, *flags, f"--user-data-dir={tmp_path / f'profile{width}'}", "--dump-dom", probe.as_uri()]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
        return json.loads(unescape(dom.partition('<pre id="result">')[2].partition("</pre>")[0]))

    return load


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    with use_workspace(tmp_path_factory.mktemp("report")) as folder:
        write_dataset(7, [*ONE_EACH, (), ()])
        stock.plan_and_preprocess(7)
        configure(7, "tiny", small=True, settings=["epochs=2", "steps_per_epoch=50", "validation_steps=1", "seed=0"])
        stock.train(7, "tiny", 0, "nnUNetTrainerRAMP_Marginal")
    return folder


@pytest.fixture
def model(trained_once, tmp_path):
    """A copy of the model of dataset 7: fold 0, on three sources with one structure each and an unlabelled one."""
    with use_workspace(shutil.copytree(trained_once, tmp_path / "nnunet")) as folder:
        yield next(folder.glob("results/*/nnUNetTrainer*"))


@pytest.fixture(autouse=True)
def predicting_on_the_cpu(monkeypatch):
    """These models are barely trained and so near to ties that a GPU's float16 would give other masks."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
