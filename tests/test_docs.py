"""The manual's commands and links are those of today's product."""

import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer

import nnunet_ramp
from nnunet_ramp.cli import app
from nnunet_ramp.recipe.overrides import overridden, parse_settings
from nnunet_ramp.recipe.settings import DEFAULT
from tests.support import phantoms
from tests.support.stock import serial_pools

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_every_documented_command_is_accepted():
    group = typer.main.get_command(app)
    shown = set()
    for page in PAGES:
        code = "".join(page.read_text().split("```")[1::2]).replace("\\\n", "")
        for line in re.findall(r"^nnunet-ramp (.+)$", code, re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            parameters = group.commands[name].make_context(name, arguments).params
            if name == "configure":
                overridden(DEFAULT, parse_settings(parameters["settings"] or ()))
            shown.add(name)
    assert shown == set(group.commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index.parent / file for file in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(PAGES[1:]) - listed == {index}


def test_the_readmes_sources_file_converts(workspace, tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    (tmp_path / "sources.toml").write_text(text)
    random = np.random.default_rng(0)
    for source in tomllib.loads(text)["sources"].values():
        image, labels = phantoms.phantom(random, (8, 16, 16))
        masks = [*source.get("masks", {}).values(), *filter(None, [source.get("labels")])]
        files = {source["images"]: image.astype(np.int16) * 5 - 1000} | {
            path: np.uint8(labels == value) for value, path in enumerate(masks, 1)
        }
        for path, values in files.items():
            phantoms.write_image(tmp_path / path.format(case="1"), values)
    cases = nnunet_ramp.convert(tmp_path / "sources.toml", 501).table.cases
    assert {case: record.annotated for case, record in cases.items()} == {
        "pulmonology_1": ("left_lung", "right_lung"),
        "cardiology_1": ("heart",),
        "archive_1": (),
    }


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_python_examples_run(page, manual):
    names = {"__name__": "example"}
    with serial_pools():
        for example in examples_in(page):
            exec(compile(example, page, "exec"), names)


def test_the_api_page_names_all_that_is_public():
    text = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in nnunet_ramp.__all__ if not re.search(rf"`{name}\b", text)] == []
