import copy

import pytest
import torch
from timm.optim.muon import Muon as TimmMuon

from nnunet_ramp.recipe.settings import Muon
from nnunet_ramp.training.optimiser import LinearSchedule, MuonWithAdamW
from tests.training.trainers import FLAT, SOLID, started


@pytest.mark.parametrize("dataset", [FLAT, SOLID])
def test_hidden_kernels_move_as_under_timms_muon_and_the_rest_as_under_adamw(planned, dataset):
    network = started(dataset).network
    twin = copy.deepcopy(network)
    ours = MuonWithAdamW(network, Muon(), 0.01, torch.bfloat16)
    twins = dict(zip(network.parameters(), twin.parameters(), strict=True))
    hidden, others = ([twins[weights] for weights in group["params"]] for group in ours.param_groups)
    assert len(hidden) + len(others) == len(twins)
    wide = {weights for weights in others if weights.ndim > 1}
    assert wide == {twin.encoder.stages[0][0].convs[0].conv.weight, *(head.weight for head in twin.decoder.seg_layers)}
    theirs = [
        TimmMuon([{"params": hidden, "use_muon": True}], 0.01, 0.05, nesterov=True, ns_coefficients="original"),
        torch.optim.AdamW(others, 0.01, (0.9, 0.99), weight_decay=0),
    ]
    for _ in range(2):
        for mine, other in twins.items():
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    # Two steps move a weight by about 0.004.
    torch.testing.assert_close(list(twins), list(twins.values()), atol=5e-4, rtol=0)


@pytest.mark.parametrize(("block", "rows"), [(4, 4), (12, 8), (1000, 32)])
def test_a_cpu_orthogonalises_equal_blocks_of_rows_and_moves_them_as_far(planned, block, rows):
    network = started(SOLID).network
    optimizer = MuonWithAdamW(network, Muon(cpu_block=block, weight_decay=0), 1.0, torch.float32)
    kernel = next(weights for weights in optimizer.param_groups[0]["params"] if weights.shape[:2] == (32, 32))
    before = kernel.detach().clone()
    # Every block has the same gradient. Taken whole, the kernel would have too few directions for this.
    kernel.grad = torch.empty_like(kernel).copy_(torch.randn_like(kernel[:rows]).repeat(32 // rows, 1, 1, 1, 1))
    optimizer.step()
    blocks = (kernel.detach() - before).reshape(32 // rows, rows, -1)
    strengths = torch.linalg.svdvals(blocks) / (0.2 * blocks.shape[2] ** 0.5)
    assert 0.65 < strengths.min() <= strengths.max() < 1.25


def rates(steps, numbers):
    optimizer = torch.optim.SGD([{"params": torch.zeros(1)}, {"params": torch.zeros(1)}])
    schedule = LinearSchedule(optimizer, Muon(), 0.01, steps // 100, 100)
    for number in numbers:
        schedule.set_step(number)
        (rate,) = {group["lr"] for group in optimizer.param_groups}
        yield rate


def test_the_rate_rises_briefly_and_falls_to_nothing():
    assert list(rates(1000, [0, 29, 514, 999])) == pytest.approx([0.01 / 30, 0.01, 0.005, 0], abs=2e-5)


def test_a_long_run_peaks_lower():
    assert list(rates(100_000, [2999])) == pytest.approx([0.002])
