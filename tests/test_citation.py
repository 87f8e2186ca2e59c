import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]


def test_citation_matches_release_and_links_every_paper():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_bytes())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert [citation[key] for key in ("title", "version", "license")] == [
        project[key] for key in ("name", "version", "license")
    ]
    assert all(paper["authors"] and paper.keys() & {"doi", "url"} for paper in citation["references"])
