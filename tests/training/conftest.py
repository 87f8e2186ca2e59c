import itertools
from contextlib import contextmanager

import pytest


@pytest.fixture
def one_thread():
    """Run torch on one thread, since a model this small spends most of its time waking others."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def register_step_hook(callback):
    """Call `callback(features, labels)` with the loss's inputs at each training step, through torch's global hook."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    def call_for_loss(module, inputs):
        if type(module).__name__ in ("MultiVectorMultipleNegativesRankingLoss", "DistillationLoss"):
            callback(*inputs)

    return register_module_forward_pre_hook(call_for_loss)


@pytest.fixture
def batches():
    """For each training step, the token ids [column][row] and the labels that reached the loss."""
    recorded = []

    def record_batch(features, labels):
        recorded.append(([column["input_ids"].tolist() for column in features], labels))

    with register_step_hook(record_batch):
        yield recorded


@pytest.fixture
def interrupt_after():
    """A context manager in which training is interrupted, as by Ctrl-C, after a number of steps."""

    @contextmanager
    def expect_interrupt(step_count):
        steps = itertools.count()

        def count_step(*_):
            if next(steps) == step_count:
                raise KeyboardInterrupt

        with register_step_hook(count_step), pytest.raises(KeyboardInterrupt):
            yield

    return expect_interrupt
