import json
from pathlib import Path

from colbert_pyserini.store import manifest

RELEASED = Path(__file__).parent / "1"


def test_read_manifest_accepts_an_old_checksum_after_a_field_is_added(monkeypatch):
    class FutureManifest(manifest.Manifest, frozen=True, kw_only=True):
        future_field: int = 7

    monkeypatch.setattr(manifest, "Manifest", FutureManifest)
    loaded = manifest.read_manifest(RELEASED)
    assert (loaded.future_field, loaded.identity) == (
        7,
        json.loads((RELEASED / "manifest.json").read_text())["checksum"],
    )
