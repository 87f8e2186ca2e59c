import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import WORDS

FIXTURES = Path(__file__).parent / "fixtures"
MARKER_COUNT = 3


class PlaidFixture:
    """A copy of an index that colbert-ai wrote (see make_fixtures.py), with texts of the lengths of its passages."""

    def __init__(self, directory, nbits, checkpoint):
        self.directory = shutil.copytree(FIXTURES / f"nbits{nbits}", directory)
        self.configure(checkpoint=str(checkpoint))
        self.lengths = [length for chunk in range(3) for length in self.read(f"doclens.{chunk}.json")]
        with np.load(directory / "expected.npz") as expected:
            self.query, self.scores = expected["query"], expected["scores"]
            self.vectors = np.split(expected["vectors"], np.cumsum(self.lengths)[:-1])
        self.texts = [" ".join([WORDS[-pid - 1]] * (length - MARKER_COUNT)) for pid, length in enumerate(self.lengths)]
        self.passages = [(f"p{pid}", text) for pid, text in enumerate(self.texts)]

    def read(self, name):
        return json.loads((self.directory / name).read_text())

    def write(self, name, value):
        (self.directory / name).write_text(json.dumps(value))

    def configure(self, **settings):
        metadata = self.read("metadata.json")
        self.write("metadata.json", metadata | {"config": metadata["config"] | settings})

    def add_ragatouille_files(self, texts, docids_by_pid):
        self.write("collection.json", texts)
        self.write("pid_docid_map.json", docids_by_pid)

    def remove(self, pid):
        """Remove a passage as colbert-ai's IndexUpdater does: delete its vectors, and set its length to 0."""
        chunk, position = divmod(pid, 5)
        lengths = self.read(f"doclens.{chunk}.json")
        start, end = sum(lengths[:position]), sum(lengths[: position + 1])
        for path in self.directory.glob(f"{chunk}.*.pt"):
            tensor = torch.load(path)
            torch.save(torch.cat([tensor[:start], tensor[end:]]), path)
        self.write(f"doclens.{chunk}.json", [*lengths[:position], 0, *lengths[position + 1 :]])


@pytest.fixture
def plaid(request, tmp_path, tiny_checkpoint):
    return PlaidFixture(tmp_path / "plaid", getattr(request, "param", 2), tiny_checkpoint)
